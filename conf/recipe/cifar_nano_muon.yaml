# @package _global_
# On top of cifar_nano: one recipe for every family, chosen on held-out images (docs/speed.md).
optimizer:
  lr: 1e-2
  decay: linear
