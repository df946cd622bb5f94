# @package _global_
# From scratch, within a quarter of an hour on a laptop. At this size a nano takes patches of 16.
defaults:
  - _self_
  - optional /nano_optimizer: ${dataset}_${optimizer}

dataset:
  image_size: 160
  scale: [640, 160]
head:
  channels: 64
  auxiliary_channels: 64
train:
  max_steps: 4000
  warmup_steps: 50
  batch_size: 4
  eval_every: 1000
optimizer:
  lr: 1e-3
augment:
  ratio: [1.0, 1.3]
