# @package _global_
# python train_cls.py experiment=vit_b16
paper: {top1: 82.02, top5: 95.78, parameters: 86} # Tables 4, 6 and 7

defaults:
  - override /flatten: zigzag
  - override /model: vit_b16

experiment: vit_b16
