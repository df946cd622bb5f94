# @package _global_
# Chosen on one folder of images, and confirmed on two others (docs/speed.md).
optimizer:
  lr: 3e-3
