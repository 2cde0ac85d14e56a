# Recall 10 symbols after a delay of 500 steps. The data is generated.
task: copy
seed: 0
data:
  variant: plain
  symbols: 10
  alphabet: 8
  delay: 500
  batches: 200
  valid_size: 500
  test_size: 5000
model:
  cell: lmn
  hidden_size: 64
  timescale: 500
train:
  epochs: 10
  batch_size: 16
  lr: 0.001
