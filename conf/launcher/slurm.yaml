# @package _global_
# With -m: one SLURM job array. site.yaml gives the request, and slurm.KEY=VALUE changes it for one command.
defaults:
  - override /hydra/launcher: submitit_slurm

launcher: slurm
slurm:
  partition: ${site:partition}
  account: ${site:account}
  qos: ${site:qos}
  constraint: ${site:constraint}
  time: ${site:time}
  nodes: ${site:nodes}
  gpus: ${site:gpus}
  cpus: ${site:cpus}
  memory_gb: ${site:memory_gb}
  throttle: ${site:throttle}
  # The site's `setup` and `sbatch` join at submission: Hydra would take their ${VARIABLES} for its own.

hydra:
  launcher:
    partition: ${slurm.partition}
    account: ${slurm.account}
    qos: ${slurm.qos}
    constraint: ${slurm.constraint}
    timeout_min: ${minutes:${slurm.time}}
    signal_delay_s: ${notice:${slurm.time}}
    nodes: ${slurm.nodes}
    tasks_per_node: 1 # it starts one rank for each GPU, as on a workstation
    gpus_per_node: ${nonzero:${slurm.gpus}}
    cpus_per_task: ${slurm.cpus}
    mem_gb: ${slurm.memory_gb}
    array_parallelism: ${slurm.throttle}
    max_num_timeout: 1000 # requeues after a time limit
    stderr_to_stdout: true
