format_version: 8
first_format: 8
task: classification
data_dir: /tmp/format8/data
runs_dir: /tmp/format8/runs
run_dir: /tmp/format8/stopped
overwrite: false
again: false
imports: []
score_training_images: false
command: localformer-train-cls model=localformer_nano dataset=digits +model.extra.embed_dim=8
  +model.extra.depth=2 model.identity_start=false train.max_steps=8 train.log_every=2
  run_dir=stopped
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
init: null
continue_from: null
model:
  window: null
  pool: null
  keys: null
  patch_size: null
  drop_path: null
  taps: null
  kernel: null
  tokens: null
  resize: null
  aggregator: null
  pointwise: null
  residual: null
  identity_start: false
  every_block: null
  pooling: null
  sincos_start: null
  merge: null
  grid_conv: null
  scan: null
  merge_curves: null
  by_direction: null
  name: localformer_nano
  layer_scale: false
  extra:
    embed_dim: 8
    depth: 2
  ablation: null
  ablation_args: {}
flatten:
  name: hilbert
dataset:
  name: digits
  root: null
  image_size: 8
  eval_crop: 1.0
  mean:
  - 0.3
  - 0.3
  - 0.3
  std:
  - 0.38
  - 0.38
  - 0.38
  own_normalization: false
  pixel_range: null
  holdout: 0.0
  split: null
  upright: true
  subset: null
  subset_classes: []
  skip: null
optimizer:
  name: adamw
  lr: 0.002
  warmup_lr: 0.0
  min_lr: 0.0
  decay: cosine
  weight_decay: 0.05
  betas:
  - 0.9
  - 0.999
  momentum: 0.9
  clip_norm: null
  layer_decay: 1.0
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
  epochs: 20
  max_steps: 8
  warmup_epochs: 2.0
  warmup_steps: 0
  keep_warmup_slope: false
  batch_size: 64
  freeze: []
  fit_head: false
  ema: null
  keep_best: false
  micro_batch_size: 256
  devices: null
  workers: null
  precision: auto
  compile: null
  activation_checkpointing: false
  checkpoint_every: 1000
  keep_checkpoints: 4
  eval_every: null
  log_every: 2
wandb:
  mode: disabled
  project: localformer
  entity: null
  group: null
augment:
  crop_area: null
  padding: 0
  flip: false
  rand_augment: null
  erasing: 0.0
  mixup: 0.0
  cutmix: 0.0
  smoothing: 0.1
  repeats: 1
