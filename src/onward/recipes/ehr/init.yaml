# Med-BERT on patients' diagnosis codes. Start or resume with: onward train THIS_FILE
task:
  name: ehr
  train: events.csv         # one diagnosis a row: CSV, TSV, JSONL or Parquet; or Med-BERT's pickled records
  valid: null               # with neither of these two, task.train is split by patient
  test: null
  held_out: null            # the shares for validation and test; null: task.pretrained's, else [0.1, 0.2]
  train_size: null          # train on only this many patients, with each label in proportion
  train_seed: 0             # which draws them
  subset: null              # or on this many, chosen by their ids whatever their labels
  check_data: true          # false takes data that looks like a mistake as it is

  # Columns, by name or by number from 0. Null looks for the names that MIMIC, Synthea and Med-BERT use.
  patient: null
  code: null                # several are joined: [icd_version, icd_code]
  date: null                # of the admission; this or visit is needed
  discharge: null           # optional; gives the stays
  visit: null               # optional; without it, a visit is the rows with one discharge date, or one date
  order: null               # optional; one or several that sort a visit's codes
  date_format: null         # such as "%d/%m/%Y", where the dates could be read in two ways
  admissions: null          # a table with each visit's date and discharge, such as MIMIC's ADMISSIONS.csv
  types: null               # the vocabulary of pickled records; null: PREFIX.types beside PREFIX.bencs.train
  header: null              # these three are worked out from the file when null
  separator: null
  quoted: null
  encoding: utf-8

  layers: null              # null for these four: task.pretrained's, else 6, 6, 192 and 64
  heads: null
  width: null
  feed_forward: null
  dropout: 0.1
  max_length: null          # the newest codes are kept; null: 512 to pre-train, 64 to fine-tune

  # Pre-training
  mask_rate: 0.15
  redraw_masks: 1           # every so many epochs; 0 keeps the first masks for good
  long_stay: 7              # also predict whether a stay was longer than so many days; null for no such task

  # Fine-tuning: set outcome or labels. For the paper's settings, delete the lines from epochs to eval below.
  pretrained: null          # a run of this recipe or its export; null starts from scratch
  head: first_code          # what the classifier reads; next_visit is a hidden code after the history
  outcome: []               # codes, in quotes, to predict from the visits before them
  labels: null              # or a table with a patient and a label, 0 or 1, in each row
  label: label              # that table's column

dir: runs/ehr
seed: 0
epochs: 20
batch_size: 32
precision: fp32             # or bf16, fp16
optimizer: {name: adamw, lr: 5.0e-5, weight_decay: 0.01, clip: 1.0}
schedule: {name: linear, warmup: 0.01}        # warmup in steps, or below 1 a share of the run
eval: {every: 1epoch, best: loss}             # to fine-tune: {every: 1epoch, best: roc_auc, patience: 20}

# These do not change the result, so they may differ when the run resumes.
checkpoint: {keep: 3}
log: {every: 100}
workers: 0
