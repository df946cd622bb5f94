# @package _global_
# python train_cls.py experiment=localformer_l14
paper: {top1: 83.43, top5: 96.44, parameters: 304} # Table 4

defaults:
  - override /flatten: hilbert
  - override /model: localformer_l14

experiment: localformer_l14
train:
  micro_batch_size: 64 # fits 40 GB
