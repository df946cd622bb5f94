# @package _global_
# python train_cls.py experiment=fpn_mlp_hilbert
paper: {top1: 85.71, top5: 99.58} # Table 8

defaults:
  - override /dataset: cifar10
  - override /flatten: hilbert
  - override /model: fpn_mlp

experiment: fpn_mlp_hilbert
