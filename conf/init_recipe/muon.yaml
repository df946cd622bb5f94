# @package _global_
# The same fine-tuning as with AdamW, whose learning rates Muon shares.
defaults:
  - adamw
