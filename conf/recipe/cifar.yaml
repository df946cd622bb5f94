# @package _global_
# Our reading of Section 4.3: the optimizer and schedule of Section 4.1, with only a padded crop and a flip.
dataset:
  image_size: 32
  mean: [0.4914, 0.4822, 0.4465]
  std: [0.2470, 0.2435, 0.2616]
train:
  epochs: 300
  warmup_epochs: 10
  batch_size: 256
optimizer:
  lr: 1e-3
  warmup_lr: 1e-6
  min_lr: 1e-5
  weight_decay: 0.05
augment:
  padding: 4
  flip: true
