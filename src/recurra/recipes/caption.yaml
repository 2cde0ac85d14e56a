# Caption photos, from COCO or Karpathy JSON: set data.path. Without it, generated scenes of digits.
task: caption
seed: 0
data:
  train_scenes: 5000
  test_scenes: 1000
model:
  cell: lstm
  hidden_size: 256
  embedding_size: 256
  conditioning: every
  output_dropout: 0.3
train:
  epochs: 12
  least_steps: 25
  batch_size: 32
  precision: auto
  lr: 0.003
  weight_decay: 0.05
  log_every: 25
