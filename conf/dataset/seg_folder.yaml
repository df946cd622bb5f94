# @package _global_
# Your own images and masks, in ADE20K's layout: dataset.root=FOLDER dataset.num_classes=N.
defaults:
  - /recipe: upernet

task: segmentation
dataset:
  name: seg_folder
train:
  max_steps: 10000
  warmup_steps: 500
  eval_every: 1000
