# A variational autoencoder of MNIST, or of your own images: set data.path.
task: vae
seed: 0
model:
  latent: {kind: gaussian, size: 32}
  likelihood: {kind: bernoulli}
  coder: {kind: dense, width: 256, activation: gelu}
train:
  epochs: 40
  batch_size: 256
  precision: auto
  lr: 0.003
  clip_norm: null
  schedule: linear
  warmup: 0.02
  log_every: 50
