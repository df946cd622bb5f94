# @package _global_
defaults:
  - override /flatten: zigzag+column
  - override /nano: ${dataset}

model:
  name: scan_nano
