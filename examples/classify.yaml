# DistilBERT on GoEmotions: 28 emotions, one or several to a Reddit comment.
# examples/README.md says where to get the files. Start or resume with: onward train examples/classify.yaml
task:
  name: classify
  train: ${oc.env:ONWARD_DATA,data}/goemotions/train.tsv.gz
  valid: ${oc.env:ONWARD_DATA,data}/goemotions/dev.tsv
  test: ${oc.env:ONWARD_DATA,data}/goemotions/test.tsv
  labels: ${oc.env:ONWARD_DATA,data}/goemotions/labels.txt
  model: distilbert/distilbert-base-uncased
  class_weights: max
  threshold: 0.3
  max_length: 50

dir: runs/emotions
epochs: 2
batch_size: 32
precision: auto             # bf16 where the processor has instructions for it, and else fp32
optimizer: {lr: 1e-4, weight_decay: 0.01, clip: 1.0}
schedule: {name: linear, warmup: 0.06}
eval: {every: 1epoch, best: f1_macro}
checkpoint: {keep: 2}
