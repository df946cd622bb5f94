# @package _global_
# python train_cls.py experiment=localformer_b16_zigzag
paper: {top1: 82.14, top5: 95.81} # Table 7

defaults:
  - override /flatten: zigzag
  - override /model: localformer_b16

experiment: localformer_b16_zigzag
