# A variational recurrent network that passes over still images: MNIST, unless you set data.path.
task: vrnn
seed: 0
data:
  kind: images
model:
  cell: lstm
  hidden_size: 64
  num_layers: 2
  features: 256
  latent: {size: 32}
  passes: 3
train:
  epochs: 10
  batch_size: 128
  lr: 0.003
  precision: auto
  log_every: 50
