# @package _global_
# python train_cls.py experiment=mixer_b4
paper: {top1: 80.48, top5: 98.32} # Table 8

defaults:
  - override /dataset: cifar10
  - override /flatten: zigzag
  - override /model: mixer_b4

experiment: mixer_b4
