# The run of examples/spectrogram.yaml, fine-tuned to tell Bonn's five classes apart. E_S holds the seizures.
task:
  name: spectrogram
  mode: finetune
  pretrained: runs/eeg
  train: ${oc.env:ONWARD_DATA,data}/eeg/bonn.zip
  test_size: 0.2
  rate: 173.61
  window: 4
  stride: 0.5
  pool: null                # the label holds for the whole window, and not only for its middle
  per_class: true

dir: runs/eeg-classes
steps: 600
optimizer: {lr: 3e-3}
schedule: {name: cosine, warmup: 0.05}
eval: {every: 100, batch_size: 256}
log: {every: 100}
