# @package _global_
# python train_cls.py experiment=localformer_s14
paper: {top1: 80.41, top5: 95.33, parameters: 22} # Tables 4 and 6

defaults:
  - override /flatten: hilbert
  - override /model: localformer_s14

experiment: localformer_s14
train:
  micro_batch_size: 256
