# @package _global_
# python train_cls.py experiment=mixer_b4_hilbert
paper: {top1: 81.68, top5: 98.57} # Table 8

defaults:
  - override /dataset: cifar10
  - override /flatten: hilbert
  - override /model: mixer_b4

experiment: mixer_b4_hilbert
