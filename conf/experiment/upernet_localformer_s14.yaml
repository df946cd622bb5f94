# @package _global_
# python train_seg.py experiment=upernet_localformer_s14 init=RUN_OF_localformer_s14_336
paper: {miou: 44.76, parameters: 58, multiply_adds: 326} # Table 5

defaults:
  - override /flatten: hilbert
  - override /model: localformer_s14

task: segmentation
experiment: upernet_localformer_s14
init: "" # must be given
model:
  resize: sequence
  drop_path: 0.15
