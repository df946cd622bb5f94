# @package _global_
# Section 4.3, on top of the DeiT recipe. The position table is resized once, along the curve.
init: "" # must be given
model:
  resize: sequence
train:
  epochs: 30
  warmup_epochs: 10
  micro_batch_size: 32
optimizer:
  lr: 1e-5
  warmup_lr: 1e-8 # our reading: DeiT's floors would lie at or near this peak, so they shrink with it
  min_lr: 1e-7
  weight_decay: 0.1
