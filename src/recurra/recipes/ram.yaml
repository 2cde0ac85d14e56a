# The Recurrent Attention Model: classify a digit, or your own images, from six glimpses of 8×8 pixels.
task: ram
seed: 0
data:
  source: mnist
model:
  glimpses: 6
  glimpse_size: 8
train:
  epochs: 30
  batch_size: 128
  precision: auto
  lr: 0.002
  weight_decay: 0.05
  label_smoothing: 0.1
  log_every: 50
