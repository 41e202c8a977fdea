# GPT-1 on RTE, at the settings of Radford et al. (2018): does the first text entail the second?
task:
  name: gpt
  mode: entailment
  model: openai-community/openai-gpt
  train: ${oc.env:ONWARD_DATA,data}/rte/train.tsv
  test: ${oc.env:ONWARD_DATA,data}/rte/dev.tsv
  valid_size: 0             # the last weights are scored, so nothing is chosen
  text: [sentence1, sentence2]
  lm_weight: 0.5

dir: runs/gpt-rte
seed: 42
epochs: 3
epoch_size: 2464            # 77 whole batches of the 2,490 pairs
batch_size: 32
slices: 4
precision: auto
optimizer:
  lr: 6.25e-5
  weight_decay: 0.01
  clip: 1.0
  groups: [{match: ["*.bias", "*.ln_*"], weight_decay: 0}]
schedule: {name: linear, warmup: 0.002}
