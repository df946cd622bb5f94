# @package _global_
# python train_seg.py experiment=upernet_localformer_b16 init=RUN_OF_localformer_b16_384
paper: {miou: 46.34, parameters: 144, multiply_adds: 395} # Table 5

defaults:
  - override /flatten: hilbert
  - override /model: localformer_b16

task: segmentation
experiment: upernet_localformer_b16
init: "" # must be given
model:
  resize: sequence
  drop_path: 0.35
