# DistilGPT2 fine-tuned on RTE: does the first text entail the second?
task:
  name: gpt
  mode: entailment
  model: distilbert/distilgpt2
  train: ${oc.env:ONWARD_DATA,data}/rte/train.tsv
  test: ${oc.env:ONWARD_DATA,data}/rte/dev.tsv
  valid_size: 250
  text: [sentence1, sentence2]
  context: 256
  lm_weight: 0              # the paper found that the auxiliary loss helps on large data sets only

dir: runs/gpt-rte
epochs: 2
batch_size: 16
