# @package _global_
# python train_cls.py experiment=vit_t16
paper: {top1: 70.38, top5: 88.75, parameters: 5.7} # Table 4

defaults:
  - override /flatten: zigzag
  - override /model: vit_t16

experiment: vit_t16
