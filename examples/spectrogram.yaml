# A small BrainBERT pre-trained on the Bonn EEG. Of each folder, files 071 to 080 validate and 081 to 100 test.
# examples/README.md says where to get the file. Go on with examples/spectrogram-bonn.yaml.
task:
  name: spectrogram
  train: ${oc.env:ONWARD_DATA,data}/eeg/bonn.zip
  test_size: 0.2
  rate: 173.61
  window: 4
  stride: 0.5
  segment: 64
  hop: 16
  bins: 24
  trim: 2
  zscore: training          # which keeps the amplitudes that tell these recordings apart
  layers: 2
  width: 64
  heads: 4
  feed_forward: 128
  dropout: 0
  mask_rate: 0.08
  content_weight: 0.5       # the paper's 2 suits z-scores by window, and here pulls every guess outwards

dir: runs/eeg
steps: 2000
batch_size: 64
optimizer: {lr: 1e-2}
schedule: {name: cosine}
eval: {every: 500, batch_size: 256}
samples: {every: 500}
log: {every: 100}
