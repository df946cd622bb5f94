# @package _global_
# python train_cls.py experiment=swin_s3_t
paper: {top1: 82.08, top5: 95.63} # Table 8

defaults:
  - override /flatten: zigzag
  - override /model: swin_s3_t

experiment: swin_s3_t
