task: pixels
seed: 0
data:
  path: null
  source: digits
  valid_share: 0.15
  jitter:
    shift: 0.5
    rotate: 10.0
    zoom: 0.1
model:
  cell: gru
  hidden_size: 2
  num_layers: 1
  bidirectional: false
  dropout: 0.0
  timescale: null
  options: {}
train:
  epochs: 2
  max_steps: 4
  patience: null
  batch_size: 512
  optimiser: adamw
  lr: 0.01
  momentum: 0.9
  weight_decay: 0.05
  clip_norm: 1.0
  schedule: cosine
  warmup: 0.05
  log_every: 10
  checkpoint_every: null
  checkpoint_seconds: 30.0
  label_smoothing: 0.1
