# @package _global_
defaults:
  - /recipe/upernet_nano_muon
