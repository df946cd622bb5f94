# @package _global_
# python train_cls.py experiment=localformer_b16
paper: {top1: 82.47, top5: 96.00, parameters: 86} # Tables 4, 6 and 7

defaults:
  - override /flatten: hilbert
  - override /model: localformer_b16

experiment: localformer_b16
