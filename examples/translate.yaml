# A small Transformer from German to English on Multi30k's picture captions.
# examples/README.md says where to get the files. Start or resume with: onward train examples/translate.yaml
task:
  name: translate
  train:
    - ${oc.env:ONWARD_DATA,data}/multi30k/train.de.gz
    - ${oc.env:ONWARD_DATA,data}/multi30k/train.en.gz
  valid:
    - ${oc.env:ONWARD_DATA,data}/multi30k/val.de.gz
    - ${oc.env:ONWARD_DATA,data}/multi30k/val.en.gz
  test:
    - ${oc.env:ONWARD_DATA,data}/multi30k/test_2016_flickr.de.gz
    - ${oc.env:ONWARD_DATA,data}/multi30k/test_2016_flickr.en.gz
  vocabulary: 4000
  shared_vocabulary: false
  encoder_layers: 3
  decoder_layers: 2
  width: 192
  feed_forward: 512
  dropout: 0.1

dir: runs/multi30k
epochs: 8
max_tokens: 1500
precision: auto             # bf16 where the processor has instructions for it, and else fp32
optimizer: {lr: 3e-3}
schedule: {name: linear, warmup: 300}
eval: {every: 1epoch, best: bleu}
checkpoint: {every: 150, keep: 5}
log: {every: 50}
