# @package _global_
# python train_cls.py experiment=vit_l14
paper: {top1: 82.98, top5: 96.17, parameters: 304} # Table 4

defaults:
  - override /flatten: zigzag
  - override /model: vit_l14

experiment: vit_l14
train:
  micro_batch_size: 64 # fits 40 GB
