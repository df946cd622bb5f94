# @package _global_
# CamVid's street scenes (Brostow et al.) with 11 classes, as a seg_folder. docs/segmentation.md has the layout.
defaults:
  - seg_folder

task: segmentation
dataset:
  root: ${data_dir}/camvid
  num_classes: 11
  ignore_index: 11
  classes: [sky, building, pole, road, pavement, tree, sign, fence, car, pedestrian, bicyclist]
