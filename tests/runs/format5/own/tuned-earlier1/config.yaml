format_version: 5
first_format: 5
task: classification
data_dir: /tmp/format5/data
runs_dir: /tmp/format5/runs
run_dir: /tmp/format5/own/tuned
overwrite: false
again: true
imports:
- ideas.py
score_training_images: false
command: localformer-train-cls model=localformer_nano +model.extra.embed_dim=8 +model.extra.depth=2
  dataset=folder dataset.root=images dataset.image_size=8 init=classifier 'imports=[ideas.py]'
  flatten=rolled train.max_steps=2 again=true run_dir=own/tuned
launcher: local
slurm:
  partition: null
  account: null
  qos: null
  constraint: null
  time: '24:00:00'
  nodes: 1
  gpus: 4
  cpus: 32
  memory_gb: null
  throttle: 16
  setup: []
  sbatch: {}
experiment: null
paper: {}
seed: 0
init: /tmp/format5/classifier/last.pt
continue_from: null
model:
  window: null
  pool: null
  keys: null
  patch_size: null
  drop_path: 0.0
  taps: null
  kernel: null
  tokens: null
  resize: null
  aggregator: null
  pointwise: null
  residual: null
  identity_start: null
  every_block: null
  pooling: null
  merge: null
  by_direction: null
  name: localformer_nano
  layer_scale: true
  extra:
    embed_dim: 8
    depth: 2
flatten:
  name: rolled
dataset:
  name: folder
  root: /tmp/format5/images
  image_size: 8
  eval_crop: 0.875
  mean:
  - 0.485
  - 0.456
  - 0.406
  std:
  - 0.229
  - 0.224
  - 0.225
  own_normalization: false
  pixel_range: null
  split: null
  upright: true
  subset: null
  subset_classes: []
  skip: null
  holdout: 0.0
optimizer:
  name: adamw
  lr: 0.0001
  warmup_lr: 0.0
  min_lr: 0.0
  decay: cosine
  weight_decay: 0.05
  betas:
  - 0.9
  - 0.999
  momentum: 0.9
  clip_norm: null
  layer_decay: 0.75
  groups:
    no_decay:
      match:
      - '*pos_embed'
      - '*cls_token'
      - '*relative_position_bias_table'
      max_dims: 1
      lr_scale: 1.0
      weight_decay: 0.0
    head:
      match:
      - head.*
      - '*_head.*'
      max_dims: null
      lr_scale: 1.0
      weight_decay: null
    aggregator:
      match:
      - '*aggregator.*'
      max_dims: null
      lr_scale: 1.0
      weight_decay: null
train:
  epochs: 5
  max_steps: 2
  warmup_epochs: 0.0
  warmup_steps: 200
  keep_warmup_slope: true
  batch_size: 16
  freeze: []
  fit_head: true
  ema: null
  keep_best: true
  micro_batch_size: 256
  devices: null
  workers: null
  precision: auto
  compile: null
  activation_checkpointing: false
  checkpoint_every: 1000
  keep_checkpoints: 4
  eval_every: null
  log_every: 50
wandb:
  mode: disabled
  project: localformer
  entity: null
  group: null
augment:
  crop_area:
  - 0.8
  - 1.0
  padding: 0
  flip: true
  rand_augment: null
  erasing: 0.0
  mixup: 0.0
  cutmix: 0.0
  smoothing: 0.0
  repeats: 1
