# @package _global_
# python train_cls.py experiment=fpn_mlp
paper: {top1: 81.42, top5: 99.18} # Table 8

defaults:
  - override /dataset: cifar10
  - override /flatten: zigzag
  - override /model: fpn_mlp

experiment: fpn_mlp
