format_version: 8
first_format: 8
task: extrapolation
data_dir: /tmp/format8/data
runs_dir: /tmp/format8
run_dir: /tmp/format8/evaluation
overwrite: false
again: false
imports: []
score_training_images: false
command: localformer-eval checkpoint=classifier runs_dir=. 'sizes=[12]' 'resize=[grid]'
  run_dir=evaluation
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
checkpoint: /tmp/format8/classifier/last.pt
sizes:
- 12
resize:
- grid
curves: []
other_order: false
dataset:
  name: null
  root: null
  subset: null
  subset_classes: []
  skip: null
  pixel_range: null
model:
  window: null
  pool: null
  keys: null
test:
  mode: null
  stride: null
batch_size: 32
devices: null
workers: null
precision: auto
