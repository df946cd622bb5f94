# @package _global_
model:
  name: scan_t16
  drop_path: 0.1 # as for the ViT of this size
