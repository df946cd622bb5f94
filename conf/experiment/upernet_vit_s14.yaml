# @package _global_
# python train_seg.py experiment=upernet_vit_s14 init=RUN_OF_vit_s14_336
paper: {miou: 44.05, parameters: 58, multiply_adds: 326} # Table 5

defaults:
  - override /flatten: zigzag
  - override /model: vit_s14

task: segmentation
experiment: upernet_vit_s14
init: "" # must be given
model:
  resize: sequence
  drop_path: 0.15
