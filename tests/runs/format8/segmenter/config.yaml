format_version: 8
first_format: 8
task: segmentation
data_dir: /tmp/format8/data
runs_dir: /tmp/format8/runs
run_dir: /tmp/format8/segmenter
overwrite: false
again: false
imports: []
score_training_images: false
command: localformer-train-seg model=localformer_nano dataset=digit_scenes +model.extra.embed_dim=8
  train.max_steps=2 head.channels=4 head.auxiliary_channels=4 model.identity_start=false
  run_dir=segmenter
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
  ablation: null
  ablation_args: {}
flatten:
  name: hilbert
dataset:
  name: digit_scenes
  root: null
  image_size: 32
  eval_crop: 1.0
  mean:
  - 0.15
  - 0.15
  - 0.15
  std:
  - 0.3
  - 0.3
  - 0.3
  own_normalization: false
  pixel_range: null
  holdout: 0.0
  split: null
  num_classes: 11
  ignore_index: 255
  reduce_zero_label: false
  mask_values: []
  mask_colors: []
  ignore_colors: []
  mask_orientation: null
  classes:
  - ground
  - zero
  - one
  - two
  - three
  - four
  - five
  - six
  - seven
  - eight
  - nine
  scale:
  - 48
  - 32
optimizer:
  name: adamw
  lr: 0.002
  warmup_lr: 0.0
  min_lr: 0.0
  decay: cosine
  weight_decay: 0.01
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
  epochs: null
  max_steps: 2
  warmup_epochs: 0.0
  warmup_steps: 20
  keep_warmup_slope: false
  batch_size: 8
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
  eval_every: 150
  log_every: 50
wandb:
  mode: disabled
  project: localformer
  entity: null
  group: null
augment:
  ratio:
  - 1.0
  - 1.0
  max_class_share: 1.0
  flip: false
  photometric: false
head:
  channels: 4
  auxiliary_channels: 4
  auxiliary_weight: 0.4
  blocks: []
test:
  mode: null
  stride: null
