# @package _global_
# python train_cls.py experiment=localformer_s14_336 init=RUN_OF_localformer_s14
paper: {top1: 82.91, untuned_top1: 78.61} # Table 6

defaults:
  - /recipe/fine_tuning
  - override /flatten: hilbert
  - override /model: localformer_s14

experiment: localformer_s14_336
dataset:
  image_size: 336
