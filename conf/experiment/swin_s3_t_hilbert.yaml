# @package _global_
# python train_cls.py experiment=swin_s3_t_hilbert
paper: {top1: 82.34, top5: 95.85} # Table 8

defaults:
  - override /flatten: hilbert
  - override /model: swin_s3_t

experiment: swin_s3_t_hilbert
