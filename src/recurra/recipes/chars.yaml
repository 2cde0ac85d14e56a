# Predict the next byte of any text file: set data.path.
task: chars
seed: 0
model:
  cell: lstm
  hidden_size: 256
  num_layers: 2
  dropout: 0.1
  output_dropout: 0.1
  weight_dropout: 0.1
train:
  epochs: 10
  batch_size: 32
  truncate: 128
  precision: bfloat16
  optimiser: muon
  lr: 0.01
  weight_decay: 0.1
  schedule: linear
  warmup: 0.02
  groups:
    - {match: front, optimiser: adamw}
    - {match: readout, optimiser: adamw}
