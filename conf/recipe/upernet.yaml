# @package _global_
# Section 4.2: mmseg's recipe of 80,000 steps for a ViT.
dataset:
  image_size: ${whole_patches:512,${model.name}} # 504 for patches of 14
  scale: [2048, 512]
train:
  max_steps: 80000
  warmup_steps: 1500
  batch_size: 16
  micro_batch_size: 4
  eval_every: 8000
optimizer:
  lr: 6e-5
  decay: linear
  weight_decay: 0.01
augment:
  ratio: [0.5, 2.0]
  max_class_share: 0.75
  flip: true
  photometric: true
