# @package _global_
defaults:
  - /recipe/cifar_nano_muon
