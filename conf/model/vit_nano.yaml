# @package _global_
defaults:
  - override /nano: ${dataset}

model:
  name: vit_nano
traits: {vit: true, runs: true}
