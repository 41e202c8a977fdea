# A small Glow on 8,000 of MNIST's digits. The last 2,000 validate, and sample grids go to runs/glow/samples.
# examples/README.md says where to get the files. Start or resume with: onward train examples/glow.yaml
task:
  name: glow
  train: ${oc.env:ONWARD_DATA,data}/mnist/t10k-images-idx3-ubyte.gz
  valid_size: 2000
  levels: 2
  depth: 6
  width: 64
  logit: 1e-5
  temperatures: [0.5, 0.7, 0.9, 1]

dir: runs/glow
epochs: 20
batch_size: 32
activation_checkpointing: false
optimizer: {lr: 5e-3, clip: 5}
schedule: {name: cosine, warmup: 4000examples}
ema: 0.99
eval: {every: 2epochs, batch_size: 200}
samples: {every: 20epochs, at: [1epoch, 10epochs]}
log: {every: 50}
