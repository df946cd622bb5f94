# @package _global_
# python train_cls.py experiment=localformer_b16_token
paper: {top1: 81.78, top5: 95.63, parameters: 86} # Table 4

defaults:
  - override /flatten: hilbert
  - override /model: localformer_b16

experiment: localformer_b16_token
model:
  pooling: token
