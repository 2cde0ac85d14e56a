# Answer questions about stories with an end-to-end memory network: set data.path to the bAbI tasks.
task: babi-qa
seed: 0
model:
  embedding_size: 50
  hops: 3
  empty_memories: 0.08
  standing_memories: 8
  dropout: 0.1
train:
  linear_epochs: 15
  epochs: 40
  batch_size: 64
  lr: 0.005
  weight_decay: 0.05
  log_every: 100
