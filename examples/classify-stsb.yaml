# Regression on pairs: how alike in meaning are two sentences, from 0 to 5? The files have no header.
task:
  name: classify
  regression: true
  model: sentence-transformers/all-MiniLM-L6-v2   # which was itself trained on sentence pairs
  train: ${oc.env:ONWARD_DATA,data}/stsb/train.csv
  valid: ${oc.env:ONWARD_DATA,data}/stsb/dev.csv
  test: ${oc.env:ONWARD_DATA,data}/stsb/test.csv
  text: [0, 1]
  label: 2

dir: runs/stsb
epochs: 1
batch_size: 16
optimizer: {lr: 1e-4}
eval: {best: pearson}
