format_version: 4
first_format: 4
task: extrapolation
data_dir: /tmp/stored/data
runs_dir: /tmp/stored
run_dir: /tmp/stored/evaluation
overwrite: false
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
checkpoint: /tmp/stored/classifier/last.pt
sizes:
- 12
resize:
- grid
curves: []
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
