# @package _global_
# python train_cls.py experiment=vit_t2
paper: {top1: 83.85, top5: 99.00} # Table 7

defaults:
  - override /dataset: cifar10
  - override /flatten: zigzag
  - override /model: vit_t2

experiment: vit_t2
