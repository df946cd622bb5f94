# @package _global_
# python train_seg.py experiment=upernet_vit_b16 init=RUN_OF_vit_b16_384
paper: {miou: 45.48, parameters: 144, multiply_adds: 395} # Table 5

defaults:
  - override /flatten: zigzag
  - override /model: vit_b16

task: segmentation
experiment: upernet_vit_b16
init: "" # must be given
model:
  resize: sequence
  drop_path: 0.35
