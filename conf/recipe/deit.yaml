# @package _global_
# Section 4.1, with DeiT's settings where the paper is silent. Its batch of 256 is read as each of 4 GPUs'.
train:
  epochs: 300
  warmup_epochs: 10
  batch_size: 1024
  micro_batch_size: 128
optimizer:
  lr: 1e-3
  warmup_lr: 1e-6
  min_lr: 1e-5
  weight_decay: 0.05
augment:
  crop_area: [0.08, 1.0]
  flip: true
  rand_augment: rand-m9-mstd0.5-inc1
  erasing: 0.25
  mixup: 0.8
  cutmix: 1.0
  smoothing: 0.1
  repeats: 3
