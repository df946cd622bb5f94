# @package _global_
# DINOv2's gains are small. Folded into the layers, they would make each step far larger than in DINOv2 itself.
model:
  layer_scale: true
