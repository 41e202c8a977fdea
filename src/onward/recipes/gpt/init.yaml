# A causal language model. Start or resume with: onward train THIS_FILE
task:
  name: gpt
  mode: language            # or chat, or fine-tune on a table: classification, entailment, similarity or choice
  train: train.txt          # language: a text file or a list of them; else CSV, TSV, JSONL or Parquet
  valid: null
  test: null
  valid_size: 0.1           # with no valid file: a share of train, or a number of its rows or characters
  encoding: utf-8
  check_data: true          # false takes data that looks like a mistake as it is

  model: null               # a name on the Hugging Face Hub, or an exported folder; null starts from scratch
  transfer: null            # take only the embeddings and this many of the lowest blocks; -1 takes nothing
  context: null             # tokens; null is 256 from scratch, else the model's limit up to 1,024
  dropout: null             # null is the model's own, 0.1 from scratch
  lora: null                # true trains an adapter alone; or {rank: 16, alpha: 32, dropout: 0, layers: []}
  # From scratch only:
  layers: 4
  width: 256
  heads: 4
  vocabulary: 8192          # the size of the byte-level BPE that is learnt from train

  # Samples of the language and chat modes, and their `onward predict`:
  prompts: ""               # a text or a list of texts to continue
  sample_length: 100        # tokens
  temperature: null         # 0 always takes the likeliest token; null is 0 for chat, and else 0.8

  # Fine-tuning only:
  text: text                # a column's name or number; two for a pair; else several are joined by spaces
  choices: []               # choice: a column for each
  label: label              # choice: the right one's number or letter
  labels: null              # a file of label names, one a line
  train_size: null          # train on only this many rows
  delimiter: false          # classification: put the delimiter token before the classify token
  lm_weight: 0.5            # of the auxiliary language-model loss
  per_class: false          # also score each class
  probabilities: false      # onward predict also writes logits and probabilities
  passes: null              # onward predict averages this many passes with dropout on, and gives their spread
  regression: null          # true to predict a number, and then set eval.best to rmse or pearson
  with_inputs: true         # onward predict also writes each row's ids and texts
  sheet: null               # of a workbook in which several have the columns
  header: null              # these three are worked out from the file when null
  separator: null
  quoted: null

dir: runs/gpt
seed: 0
epochs: 3
precision: fp32             # or bf16
# The defaults follow the mode. From scratch they are:
# batch_size: 16
# optimizer: {lr: 1.0e-3, weight_decay: 0.01, clip: 1.0}      # lr is 5.0e-5 with task.model
# schedule: {name: cosine, warmup: 0.02}
# For chat: batch_size 8, lr 2.0e-5, and a linear schedule. With task.lora, lr is 2.0e-4 in any mode.
# For fine-tuning on a table:
# batch_size: 32
# optimizer: {lr: 6.25e-5, weight_decay: 0.01, clip: 1.0}
# schedule: {name: linear, warmup: 0.002}
# eval: {best: accuracy}

# These do not change the result, so they may differ when the run resumes.
checkpoint: {keep: 3}
samples: {every: 1epoch}
log: {every: 10}
