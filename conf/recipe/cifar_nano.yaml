# @package _global_
# Minutes on a laptop. Four epochs leave little room to overfit, so the only augmentation is the flip.
defaults:
  - _self_
  - optional /nano_optimizer: ${dataset}_${optimizer}

train:
  epochs: 4
  warmup_epochs: 0.5
  batch_size: 128
optimizer:
  lr: 2e-3
augment:
  padding: 0
