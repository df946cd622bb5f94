# @package _global_
# The scene-parsing benchmark, as scripts/prepare_ade20k.py unpacks it. 0 is unlabelled, and 1 to 150 are classes.
defaults:
  - /recipe: upernet

task: segmentation
dataset:
  name: ade20k
  root: ${data_dir}/ade20k
  num_classes: 150
  reduce_zero_label: true
