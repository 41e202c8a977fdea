task:
  name: formats.programs:Mirror
  name_of_run: fsdp
  api_token: <hidden>
dir: /tmp/runs/fsdp
seed: 0
epochs: null
steps: 16
epoch_size: null
batch_size: 4
max_tokens: null
slices: 2
threads: 1
precision: fp32
parallel: fsdp
deterministic: true
compile: false
activation_checkpointing: false
init: []
optimizer:
  name: adamw
  lr: 0.1
  weight_decay: null
  betas: null
  eps: null
  momentum: null
  options: {}
  clip: null
  groups: []
schedule:
  name: constant
  warmup: 0.0
  floor: 0.0
  decay: 0.1
  every: null
  at: []
  factor: 0.1
  patience: 10
  metric: null
freeze: []
ema: null
models: {}
skip_steps: []
phases: []
eval:
  every: 6
  at: []
  batch_size: null
  train: false
  best: loss
  mode: null
  top: 1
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
