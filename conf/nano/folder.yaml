# @package _global_
dataset:
  image_size: 64
optimizer:
  lr: 1e-3
