# @package _global_
# python train_cls.py experiment=vit_t2_hilbert
paper: {top1: 86.32, top5: 99.15} # Table 7

defaults:
  - override /dataset: cifar10
  - override /flatten: hilbert
  - override /model: vit_t2

experiment: vit_t2_hilbert
