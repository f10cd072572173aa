# @package _global_
# The general recipe, for an environment without a tuned one. No setting depends on the scale of
# rewards or observations.
defaults:
  - /net: auto
  - /baseline: value

init:
  std: 0.5
  output_scale: 0.1
lr: 3.0e-3
critic:
  gradient_steps: 4
normalize_advantages: true
normalize_observations: true
lr_decay: true
batch:
  episodes_per_update: 8
budget:
  steps: 500000
  updates: 2000  # ends the run before `steps` does if episodes are short
