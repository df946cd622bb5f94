# @package _global_
# python train_cls.py experiment=localformer_t2
paper: {top1: 85.71, top5: 99.10} # Table 7

defaults:
  - override /dataset: cifar10
  - override /flatten: hilbert
  - override /model: localformer_t2

experiment: localformer_t2
