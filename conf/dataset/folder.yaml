# @package _global_
# Your own images: dataset.root=FOLDER, with one folder for each class. The recipe suits a few thousand.
dataset:
  name: folder
  image_size: 224
  eval_crop: 0.875
train:
  epochs: 30
  warmup_epochs: 3
  batch_size: 32
optimizer:
  lr: 1e-4
  weight_decay: 0.05
augment:
  crop_area: [0.35, 1.0]
  flip: true
  smoothing: 0.1
