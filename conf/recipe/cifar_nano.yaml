# @package _global_
# A few minutes on a laptop. In so few epochs a nano does not overfit, so the padded crop would only slow it.
train:
  epochs: 4
  warmup_epochs: 0.5
  batch_size: 128
optimizer:
  lr: 2e-3
augment:
  padding: 0
