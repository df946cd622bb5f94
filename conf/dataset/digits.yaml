# @package _global_
# scikit-learn's 8x8 digits, which need no download. A mirrored digit is no digit, so there is no flip.
dataset:
  name: digits
  image_size: 8
  mean: [0.3, 0.3, 0.3]
  std: [0.38, 0.38, 0.38]
train:
  epochs: 20
  warmup_epochs: 2
  batch_size: 64
optimizer:
  lr: 2e-3
  weight_decay: 0.05
augment:
  smoothing: 0.1
