# A normalising flow for images. Start or resume with: onward train THIS_FILE
task:
  name: glow
  mode: single              # paired: train is [A, B]; conditional: train is [OBSERVED, TARGET]
  train: images             # a folder or .zip of pictures, or a .npy, .npz or IDX file
  valid: null
  test: null
  valid_size: 0.1           # with no valid: a share of train, or a number of its images
  encoding: utf-8           # of labels and orders for samples that are text
  check_data: true          # false takes data that looks like a mistake as it is
  size: null                # scale and crop every image to a square of this side
  colour: null              # null: true if any image is in colour
  volumes: false            # the arrays hold 3-D volumes
  bits: 8                   # fewer, such as 5, give cleaner samples
  augment: none             # shift; or affine, which also flips, turns, zooms and shears

  levels: null              # each halves the sides; null is as many as they allow, up to 3
  depth: 32                 # steps in each level, or a list
  width: 512                # of a coupling's network
  mixing: convolution       # lu, reverse or shuffle
  coupling: affine          # or additive
  learn_top: true           # learn the top latent's mean and spread
  logit: null               # a margin such as 1.0e-5: model the pixels' logits, which suits digits and drawings

  condition: null           # class; or in the conditional mode also number. List a file of labels last in train.
  label_weight: 0.01        # of the loss for guessing the label
  label_loss: null          # conditional: softmax or sigmoid for a class, l2 or l1 for a number
  observed_weight: 0.001    # conditional: of the observed image's own bits
  latent_loss: top          # paired: all levels' latents; or l1 or l2 between B and A's translation
  latent_weight: 1.0        # paired: 0 only logs it
  bits_weight: 1.0          # paired

  temperatures: [0, 0.25, 0.5, 0.6, 0.7, 0.8, 0.9, 1]   # a sample grid for each
  # For onward predict:
  action: null              # encode, decode, sample or translate; null is encode for one flow, else translate
  side: a                   # paired: the flow that reads the input
  temperature: 0.0          # conditional
  input_labels: null        # the input's labels, if it does not hold them

dir: runs/glow
seed: 0
epochs: 200
epoch_size: null            # the paper counts 50,000 images as an epoch
batch_size: 64              # the first batch also sets actnorm
activation_checkpointing: true
optimizer: {name: adamax, lr: 1.0e-3}
schedule: {name: constant, warmup: 10epochs}            # or such as 500000examples
ema: 0.999                  # the averaged weights are the ones validated, sampled and exported
eval: {every: 1epoch}

# These do not change the result, so they may differ when the run resumes.
samples: {at: [1epoch, 10epochs], every: 50epochs}
checkpoint: {keep: 3}
log: {every: 10}
