# @package _global_
# The same fine-tuning, with a rate for SGD.
defaults:
  - adamw
  - _self_

optimizer:
  lr: 1e-3
