# @package _global_
# python train_cls.py experiment=vit_b16_token
paper: {top1: 81.19, top5: 95.40, parameters: 86} # Table 4

defaults:
  - override /flatten: zigzag
  - override /model: vit_b16

experiment: vit_b16_token
model:
  pooling: token
