# Machine translation from line-aligned files. Start or resume with: onward train THIS_FILE
task:
  name: translate
  train: [train.de, train.en]   # the source and the target, gzipped or not
  valid: [valid.de, valid.en]   # null for none
  test: null
  weights: null             # a file with a weight for each training pair
  encoding: utf-8
  check_data: true          # false takes data that looks like a mistake as it is
  max_length: 256           # tokens
  invalid: error            # or skip: what to do with a pair that is empty or too long

  tokens: subwords          # learn a BPE; or words: split at white space, and join "@@ " in the output
  vocabulary: 8000          # its largest size
  shared_vocabulary: true   # one for both languages, with one embedding table
  vocabulary_from: null     # or take it from a run, an export, a SentencePiece .model or a dictionary

  architecture: transformer # lstm, or hybrid: a Transformer encoder and an LSTM decoder
  encoder_layers: 3
  decoder_layers: 3
  width: 256
  heads: 4                  # these three are the Transformer's
  feed_forward: 512
  norm_first: true
  attention: dot            # or mlp: the LSTM decoder's
  characters: null          # cnn or lstm: also read how each source token is spelt
  dropout: 0.1
  members: []               # runs or exports to restore side by side into one model
  combine: logits           # their mean logits, their mean probabilities, or a learnt bottleneck

  label_smoothing: 0.1
  per_sentence: false       # divide the loss by the sentences, not by the target tokens

  beam: 5                   # for the test split and onward predict
  valid_beam: 1             # 0 validates by perplexity alone
  length_penalty: 1.0       # a score is divided by the length to this power
  word_reward: 0.0
  unknown_reward: 0.0
  output_ratio: 2.0         # a translation has at most this many times the source's tokens, plus 10
  bleu_tokenizer: 13a       # sacreBLEU's: intl, zh, char or none
  ensemble: []              # onward predict and eval: further runs or exports to decode with
  ensemble_weights: []      # this model's, then theirs; equal if empty

  adversary: null           # true for adversarial training, or any of its settings, which are by default:
  # {name: brute_force, criterion: all_bad_words, weight: 0.5, warmup_epochs: 1, swaps: 1, iterations: 1,
  #  gradient: plain, per_distance: false, temperature: null, words: [], avoid: false, where: all,
  #  allowed: [], forbidden: [], neighbours: null, cosine: false}
  alternatives: null        # a file of lines "word alternative alternative …" for the adversary
  attack: false             # also score under the adversary's attack

dir: runs/translate
seed: 0
epochs: 20
max_tokens: 2048            # batch_size limits the sentences; give either or both
precision: fp32             # or bf16
optimizer: {name: adamw, lr: 1.0e-3, betas: [0.9, 0.98], weight_decay: 0.01, clip: 1.0}
schedule: {name: inverse_sqrt, warmup: 1000}
ema: null                   # such as 0.999, to validate and keep averaged weights
eval: {every: 1epoch, best: bleu, patience: null}

# These do not change the result, so they may differ when the run resumes.
checkpoint: {keep: 3}
log: {every: 10}
