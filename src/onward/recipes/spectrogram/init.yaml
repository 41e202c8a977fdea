# A Transformer on spectrograms of neural recordings. Start or resume with: onward train THIS_FILE
task:
  name: spectrogram
  mode: pretrain            # or finetune
  train: recordings         # EDF, .mat, .npy or one-column text: a file, a folder or .zip of them, or a list
  valid: null
  test: null
  valid_size: 0.1           # with no valid or test: shares, or numbers, of each folder's recordings
  test_size: 0.1            # one or two recordings are split by time
  train_size: null          # train on only this many windows
  train_seed: null          # draws them with each class in proportion; null takes a fixed set
  check_data: true          # false takes data that looks like a mistake as it is

  rate: null                # Hz. Needed where a file does not tell its own; other files are resampled to it.
  channels: []              # names or patterns, such as "LT*", or "-Status" to leave one out; all if empty
  line_frequency: null      # 50 or 60: notch it out, with its harmonics
  reference: null           # subtract the average of all channels, or that of the two neighbours
  window: 5.0               # seconds; this default is shortened for shorter recordings
  stride: null              # seconds between windows; null is the window

  pretrained: null          # a run or an export to start from
  # In this block null takes the value of pretrained, or else the one in brackets.
  transform: null           # (stft) or superlet
  segment: auto             # (400) stft: samples in each Fourier transform. auto fits it to the rate and the
                            # window, and with it the nulls of hop, bins, max_frequency and trim
  hop: null                 # (50) samples between frames
  bins: null                # (40) frequencies
  max_frequency: null       # (200) superlet, in Hz
  orders: null              # ([3, 30]) superlet: at the lowest and the highest frequency
  trim: null                # (10 for stft, 5 for superlet) frames dropped from each end
  zscore: null              # (window), or training: log-magnitudes against the training data's, keeping amplitude
  layers: null              # (6)
  width: null               # (768)
  heads: null               # (12)
  feed_forward: null        # (3072)

  dropout: 0.1
  pool: 10                  # an embedding is the mean of this many central frames; null for all
  mask_rate: 0.05           # pretrain: the chance that a band starts at a frame or a frequency
  content_weight: 2.0       # pretrain: of the error on cells more than one deviation out

  # A window's label is its subfolder's name, unless windows are centred on events:
  annotations: false        # those of EDF+ files
  events: null              # or a table with the columns recording, seconds and label
  classes: null             # finetune: join labels, and leave out the rest: {rest: [T0], move: [T1, T2]}
  per_class: false          # finetune: also each class's ROC-AUC
  at_events: false          # onward predict centres its windows on the events too, and does not slide
  embeddings: false         # finetune: onward predict also writes each window's embedding
  encoding: utf-8
  header: null              # these three are worked out from the events table when null
  separator: null
  quoted: null

dir: runs/spectrogram
seed: 0
# The defaults follow the mode. For pre-training they are:
# steps: 400000
# batch_size: 256
# optimizer: {name: lamb, lr: 1.0e-4, eps: 1.0e-6, clip: 1.0, options: {debias: false, max_norm: 10}}
# schedule: {name: step, warmup: 0.025, every: 0.01, factor: 0.99}
# eval: {every: 1000}
# For fine-tuning:
# steps: 1000
# batch_size: 64
# optimizer: {name: adamw, lr: 1.0e-3, clip: 1.0, groups: [{match: backbone, lr_scale: 0.1}]}
# schedule: {name: plateau, metric: train_loss, patience: 3}
# eval: {every: 100}
freeze: []                  # backbone, to train the head alone

# These do not change the result, so they may differ when the run resumes.
checkpoint: {keep: 3}
log: {every: 10}
workers: 0                  # processes that make the spectrograms
