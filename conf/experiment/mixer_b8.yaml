# @package _global_
# python train_cls.py experiment=mixer_b8
paper: {top1: 83.58, top5: 98.71} # Table 8

defaults:
  - override /dataset: cifar10
  - override /flatten: zigzag
  - override /model: mixer_b8

experiment: mixer_b8
