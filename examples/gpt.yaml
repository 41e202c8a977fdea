# A small GPT from scratch on Shakespeare, with a BPE of its own. The last tenth of the text validates.
# examples/README.md says where to get the file. Start or resume with: onward train examples/gpt.yaml
task:
  name: gpt
  train: ${oc.env:ONWARD_DATA,data}/shakespeare/input.txt
  valid_size: 0.1
  vocabulary: 1024
  layers: 3
  width: 128
  heads: 4
  context: 64
  dropout: 0
  prompts: ["ROMEO:\n"]

dir: runs/shakespeare
epochs: 5
batch_size: 32
optimizer: {lr: 3e-3, weight_decay: 0.1, clip: 1.0}
schedule: {name: cosine, warmup: 0.05}
