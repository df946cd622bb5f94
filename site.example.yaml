# Copy this to site.yaml, which git ignores. Leave out what your cluster does not need.
partition: gpu
account: my-lab
constraint: a100
time: 24:00:00 # of one job; a longer run saves, is requeued and resumes
nodes: 1
gpus: 4 # on each node
cpus: 64 # on each node. Most clusters count hardware threads, so this is 32 cores
memory_gb: 200
throttle: 8 # jobs of one array that run at once
setup: # shell lines that run before each job
  - module load cuda
sbatch: # any other options
  mail-type: FAIL
