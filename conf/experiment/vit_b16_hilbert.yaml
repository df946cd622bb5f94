# @package _global_
# python train_cls.py experiment=vit_b16_hilbert
paper: {top1: 82.19, top5: 95.82} # Table 7

defaults:
  - override /flatten: hilbert
  - override /model: vit_b16

experiment: vit_b16_hilbert
