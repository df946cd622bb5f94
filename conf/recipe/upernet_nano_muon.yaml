# @package _global_
# On top of upernet_nano: chosen on CamVid's held-out images, and confirmed on aerial images (docs/speed.md).
optimizer:
  lr: 1e-2
