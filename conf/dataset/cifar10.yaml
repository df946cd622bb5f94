# @package _global_
# The official archive, unpacked: the Python or the binary version.
defaults:
  - /recipe: cifar

dataset:
  name: cifar10
  root: ${data_dir}/cifar10
