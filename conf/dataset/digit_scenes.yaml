# @package _global_
# Generated scenes of three digits, which need no download.
task: segmentation
dataset:
  name: digit_scenes
  image_size: 32
  scale: [48, 32]
  mean: [0.15, 0.15, 0.15]
  std: [0.3, 0.3, 0.3]
  num_classes: 11
  classes: [ground, zero, one, two, three, four, five, six, seven, eight, nine]
head:
  channels: 64
  auxiliary_channels: 64
train:
  max_steps: 300
  warmup_steps: 20
  batch_size: 8
  eval_every: 150
optimizer:
  lr: 2e-3
  weight_decay: 0.01
