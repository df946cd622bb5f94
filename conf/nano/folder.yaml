# @package _global_
defaults:
  - _self_
  - optional /nano_optimizer: ${dataset}_${optimizer}
dataset:
  image_size: 64
optimizer:
  lr: 1e-3
