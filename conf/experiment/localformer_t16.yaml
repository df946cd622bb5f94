# @package _global_
# python train_cls.py experiment=localformer_t16
paper: {top1: 70.91, top5: 89.22, parameters: 5.7} # Table 4

defaults:
  - override /flatten: hilbert
  - override /model: localformer_t16

experiment: localformer_t16
