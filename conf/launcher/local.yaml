# @package _global_
# On this machine. The jobs of a sweep run one after another.
launcher: local
