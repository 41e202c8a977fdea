# DistilGPT2 fine-tuned on 8,000 of SST-2's phrases. Held-out phrases pick the best weights.
task:
  name: gpt
  mode: classification
  model: distilbert/distilgpt2
  train: ${oc.env:ONWARD_DATA,data}/sst2/train.tsv.gz
  test: ${oc.env:ONWARD_DATA,data}/sst2/dev.tsv
  train_size: 8000
  valid_size: 500
  text: sentence

dir: runs/gpt-sst2
epochs: 1
optimizer: {lr: 1e-4}
schedule: {warmup: 0.05}
eval: {every: 125}
