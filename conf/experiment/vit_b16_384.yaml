# @package _global_
# python train_cls.py experiment=vit_b16_384 init=RUN_OF_vit_b16
paper: {top1: 83.37, untuned_top1: 66.03} # Table 6

defaults:
  - /recipe/fine_tuning
  - override /flatten: zigzag
  - override /model: vit_b16

experiment: vit_b16_384
dataset:
  image_size: 384
