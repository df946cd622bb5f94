# @package _global_
defaults:
  - override /flatten: hilbert

model:
  name: localformer_t2
  drop_path: 0.1 # our reading: the paper gives none for T
traits: {vit: true, aggregator: true, runs: true, patch_size: 2}
