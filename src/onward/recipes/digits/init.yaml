# scikit-learn's bundled digits. Start or resume with: onward train THIS_FILE
task:
  name: digits
  width: 16                 # channels of the first layer
  dropout: 0.2
  noise: 0.05               # added to the pixels of training images, which are also shifted

dir: runs/digits
seed: 0
epochs: 20                  # or steps; with both, whichever ends first
batch_size: 64
precision: fp32             # or bf16, fp16
optimizer: {name: adamw, lr: 3e-3, clip: 1.0}  # or adam, adamax, adagrad, sgd, lamb
schedule: {name: constant, warmup: 20}         # or linear, cosine, inverse_sqrt, step, wsd, plateau
eval: {every: 50, best: accuracy}

# These do not change the result, so they may differ when the run resumes.
checkpoint: {keep: 3}
log: {every: 10}
workers: 0
