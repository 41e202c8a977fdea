# GPT-1 on Story Cloze, at the settings of Radford et al. (2018): pick the right one of two endings.
# examples/README.md says where to get the files. After training, write a submission with:
#   onward predict runs/story-cloze TEST_FILE --out submission.tsv
task:
  name: gpt
  mode: choice
  model: openai-community/openai-gpt
  train: ${oc.env:ONWARD_DATA,data}/rocstories/cloze_test_val__spring2016 - cloze_test_ALL_val.csv
  test: ${oc.env:ONWARD_DATA,data}/rocstories/cloze_test_test__spring2016 - cloze_test_ALL_test.csv
  valid_size: 374
  text: [InputSentence1, InputSentence2, InputSentence3, InputSentence4]
  choices: [RandomFifthSentenceQuiz1, RandomFifthSentenceQuiz2]
  label: AnswerRightEnding
  lm_weight: 0.5

dir: runs/story-cloze
seed: 42
epochs: 3
epoch_size: 1472            # 46 whole batches of the 1,497 stories
batch_size: 32
slices: 4                   # 8 stories at a time, as on the paper's four GPUs
precision: auto             # bf16 where the processor has instructions for it, and else fp32
optimizer:
  lr: 6.25e-5
  weight_decay: 0.01
  clip: 1.0
  groups: [{match: ["*.bias", "*.ln_*"], weight_decay: 0}]
schedule: {name: linear, warmup: 0.002}
eval: {every: 1epoch, best: accuracy}
checkpoint: {keep: 2}
