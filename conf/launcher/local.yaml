# @package _global_
# On this machine. The jobs of a sweep run one after another, or side by side if they are nanos on a CPU.
launcher: local
