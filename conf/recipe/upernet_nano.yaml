# @package _global_
# From scratch, in a quarter of an hour on a laptop. At this size a nano takes patches of 16.
dataset:
  image_size: 256
  scale: [1024, 256]
head:
  channels: 64
  auxiliary_channels: 64
train:
  max_steps: 900
  warmup_steps: 50
  batch_size: 8
  micro_batch_size: 8
  eval_every: 300
optimizer:
  lr: 2e-3
augment:
  ratio: [1.0, 1.5]
  photometric: false
