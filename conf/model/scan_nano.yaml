# @package _global_
defaults:
  - override /nano: ${dataset}

model:
  name: scan_nano
