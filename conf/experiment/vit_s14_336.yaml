# @package _global_
# python train_cls.py experiment=vit_s14_336 init=RUN_OF_vit_s14
paper: {top1: 81.99, untuned_top1: 69.89} # Table 6

defaults:
  - /recipe/fine_tuning
  - override /flatten: zigzag
  - override /model: vit_s14

experiment: vit_s14_336
dataset:
  image_size: 336
