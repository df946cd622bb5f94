# @package _global_
# python train_cls.py experiment=localformer_t2_zigzag
paper: {top1: 85.25, top5: 99.08} # Table 7

defaults:
  - override /dataset: cifar10
  - override /flatten: zigzag
  - override /model: localformer_t2

experiment: localformer_t2_zigzag
