# Every tile of an image: cluttered pairs of MNIST's digits, unless data.path names large images.
task: patches
seed: 0
model:
  tile: 50
  group: 2
  encoder: {channels: [16, 32, 64, 64], features: 128}
train:
  epochs: 3
  batch_size: 64
  precision: auto
  lr: 0.006
  schedule: linear
  log_every: 50
