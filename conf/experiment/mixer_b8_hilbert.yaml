# @package _global_
# python train_cls.py experiment=mixer_b8_hilbert
paper: {top1: 84.52, top5: 98.83} # Table 8

defaults:
  - override /dataset: cifar10
  - override /flatten: hilbert
  - override /model: mixer_b8

experiment: mixer_b8_hilbert
