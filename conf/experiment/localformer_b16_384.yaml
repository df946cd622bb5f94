# @package _global_
# python train_cls.py experiment=localformer_b16_384 init=RUN_OF_localformer_b16
paper: {top1: 83.70, untuned_top1: 69.69} # Table 6

defaults:
  - /recipe/fine_tuning
  - override /flatten: hilbert
  - override /model: localformer_b16

experiment: localformer_b16_384
dataset:
  image_size: 384
