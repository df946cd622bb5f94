# The rate and the weight decay come with the dataset's recipe.
defaults:
  - groups: standard

name: adamw
