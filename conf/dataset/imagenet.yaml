# @package _global_
# ImageNet-1K as train/WNID/ and val/WNID/, in Kaggle's layout, or as WebDataset shards (docs/cluster.md).
defaults:
  - /recipe: deit

dataset:
  name: imagenet
  root: ${data_dir}/imagenet
  image_size: 224
  eval_crop: ${crop_at:${dataset.image_size},0.875} # 1.0 from 336 pixels up
