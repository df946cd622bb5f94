# @package _global_
# python train_cls.py experiment=vit_s14
paper: {top1: 80.10, top5: 95.19, parameters: 22} # Tables 4 and 6

defaults:
  - override /flatten: zigzag
  - override /model: vit_s14

experiment: vit_s14
train:
  micro_batch_size: 256
