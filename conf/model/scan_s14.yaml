# @package _global_
defaults:
  - override /flatten: zigzag+column

model:
  name: scan_s14
  drop_path: 0.1 # as for the ViT of this size
