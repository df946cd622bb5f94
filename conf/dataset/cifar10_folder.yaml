# @package _global_
# CIFAR-10 as image files, in train/CLASS/ and val/CLASS/.
defaults:
  - /recipe: cifar

dataset:
  name: cifar10_folder
  root: ${data_dir}/cifar10-jpeg
