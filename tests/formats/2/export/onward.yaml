task:
  name: formats.programs:Mirror
  name_of_run: trainer
  api_token: <hidden>
dir: /tmp/runs/trainer
seed: 0
epochs: null
steps: 16
epoch_size: null
batch_size: 4
max_tokens: null
slices: 1
threads: 1
precision: fp32
parallel: replicate
deterministic: true
compile: false
activation_checkpointing: false
init: []
optimizer:
  name: lamb
  lr: 0.1
  weight_decay: null
  betas: null
  eps: null
  momentum: null
  options: {}
  clip: 0.5
  groups: []
schedule:
  name: plateau
  warmup: 2.0
  floor: 0.0
  decay: 0.1
  every: null
  at: []
  factor: 0.5
  patience: 0
  metric: null
freeze: []
ema: 0.5
models: {}
skip_steps: []
phases: []
eval:
  every: 2
  at: []
  batch_size: null
  train: false
  best:
  - closeness
  - loss
  mode: null
  top: 2
  patience: null
checkpoint:
  every: 6
  keep: 1
  milestones: null
  leave_out_frozen: false
log:
  every: 4
  trackers: []
samples:
  every: 1epoch
  at: []
nonfinite: stop
device: cpu
workers: 0
time_limit: null
requeue: false
