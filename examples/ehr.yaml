# Pre-trains a small Med-BERT on Synthea's simulated patients. examples/README.md says where to get the file.
# Start or resume with: onward train examples/ehr.yaml
task:
  name: ehr
  train: ${oc.env:ONWARD_DATA,data}/ehr/synthea/conditions.csv
  layers: 2
  heads: 4
  width: 64
  feed_forward: 128
  redraw_masks: 1

dir: runs/ehr
epochs: 60
batch_size: 64
optimizer: {lr: 2e-3}
schedule: {name: linear, warmup: 0.05}
eval: {every: 5epochs, best: loss}
log: {every: 100}
