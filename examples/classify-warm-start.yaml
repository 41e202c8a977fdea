# SST-2 (a positive or a negative film review), from the encoder that classify.yaml trained on GoEmotions.
# examples/README.md says where to get the files.
#
#   onward train examples/classify.yaml
#   onward export runs/emotions --checkpoint best --only '*bert.*' --out exports/emotions-encoder
#   onward train examples/classify-warm-start.yaml
task:
  name: classify
  train: ${oc.env:ONWARD_DATA,data}/sst2/train.tsv.gz
  valid: ${oc.env:ONWARD_DATA,data}/sst2/dev.tsv
  model: distilbert/distilbert-base-uncased   # as in classify.yaml: it gives the tokenizer and the layers
  text: sentence
  max_length: 64

dir: runs/sentiment
init: {from: exports/emotions-encoder}        # it holds no head, so the head for two classes starts fresh
epochs: 1
batch_size: 32
optimizer: {lr: 3e-5, weight_decay: 0.01, clip: 1.0}
schedule: {name: linear, warmup: 0.06}
eval: {every: 500, best: accuracy}
checkpoint: {keep: 2}
