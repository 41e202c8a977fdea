# Phases, a plateau, a moving average, early stopping and two optimizers in one run. It needs no data.
# onward drill examples/digits-phases.yaml --processes 2,1
task: digits
dir: runs/digits-phases
slices: 2
threads: 1
optimizer: {name: adamw, lr: 0.01, groups: [{match: "*.bias", weight_decay: 0}]}
models:
  "7": {optimizer: {name: sgd, lr: 0.1, momentum: 0.9}, best: loss}   # the last layer
schedule: {name: plateau, patience: 1, factor: 0.5}
phases:
  - {steps: 20, freeze: "0"}
  - {steps: 400, task: {noise: 0.15}}
ema: 0.9
eval: {every: 10, best: accuracy, top: 2, patience: 4}
