# Text classification with a pretrained encoder. Start or resume with: onward train THIS_FILE
task:
  name: classify
  train: train.csv          # CSV, TSV, Excel, JSON, JSONL or Parquet, gzipped or not
  valid: valid.csv          # null to hold out valid_size of the training rows
  valid_size: 0.1           # a share or a number of rows; 0 for no validation
  test: null
  model: distilbert/distilbert-base-uncased   # a name on the Hugging Face Hub, or a folder
  vectors: null             # a .vec file of fixed word vectors, in the model's place and under the LSTM head
  lora: null                # true trains an adapter and the head; or {rank: 16, alpha: 32, dropout: 0, layers: []}
  lstm: null                # true for an LSTM head, or any of its settings, which are by default:
  # {width: 256, layers: 1, bidirectional: true, dropout: 0.1, summary: concat, embedding: 128, hidden: []}
  text: text                # a column's name or its number from 0; two for pairs: [premise, hypothesis]
  context: joined           # a pair is one input; pooled or embedding: the LSTM head reads the first apart
  label: label              # holds names or numbers; several are joined by commas or given as a list
  regression: null          # true to predict a number, and then set eval.best to rmse or pearson
  labels: null              # a file of label names, one a line; null takes them from the training data
  groups: null              # a JSON file that joins labels into classes: {"positive": ["joy", "love"], ...}
  multi_label: null         # null: true if any training row has several labels
  class_weights: none       # max or sum give rare classes more weight
  threshold: 0.3            # multi-label: a label is predicted above this probability
  max_length: null          # longer texts are cut to this many tokens; null is the model's limit
  per_class: false          # also score each class: precision/joy, recall/joy, f1/joy, support/joy
  embeddings: false         # onward predict also writes each text's embedding
  with_inputs: true         # and each row's ids and texts
  header: null              # these three are worked out from the file when null
  separator: null
  quoted: null
  encoding: utf-8
  sheet: null               # of a workbook in which several have the columns
  check_data: true          # false takes data that looks like a mistake as it is

dir: runs/classify
seed: 0
epochs: 3
batch_size: 32
precision: fp32             # or bf16
optimizer: {name: adamw, lr: 5.0e-5, weight_decay: 0.01, clip: 1.0}
schedule: {name: linear, warmup: 0.1}         # warmup in steps, or below 1 a share of the run
eval: {every: 1epoch, best: f1_macro}

# These do not change the result, so they may differ when the run resumes.
checkpoint: {keep: 3}
log: {every: 10}
workers: 0
