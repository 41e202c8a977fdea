# Fine-tunes the run of examples/ehr.yaml: will a patient's next visit bring a first cardiovascular event?
# Start or resume with: onward train examples/ehr-outcome.yaml
task:
  name: ehr
  train: ${oc.env:ONWARD_DATA,data}/ehr/synthea/conditions.csv
  pretrained: runs/ehr
  # Stroke, coronary heart disease, myocardial infarction, cardiac arrest, and a history of the last two
  outcome: ["230690007", "53741008", "22298006", "410429000", "399211009", "429007001"]

dir: runs/ehr-outcome
epochs: 15
batch_size: 64
optimizer: {lr: 3e-4}
schedule: {name: constant, warmup: 0}
eval: {every: 1epoch, best: roc_auc, patience: 5}
log: {every: 100}
