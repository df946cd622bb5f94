# With Nesterov momentum. The recipes' rates are for AdamW, so this has its own.
defaults:
  - groups: standard

name: sgd
lr: 0.05
weight_decay: 1e-4
clip_norm: 1.0
