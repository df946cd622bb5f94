# @package _global_
# Fine-tuning. The head starts as a linear probe, so that no large early gradient reaches the pretrained
# layers (Kumar et al., arXiv 2202.10054). The layers then move at a low rate, the first ones least.
defaults:
  - layer_scale
  - _self_

train:
  epochs: 5
  warmup_epochs: 1
  fit_head: true
optimizer:
  lr: 3e-5
  warmup_lr: 0
  min_lr: 0
  layer_decay: 0.75
