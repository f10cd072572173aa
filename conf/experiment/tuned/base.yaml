# @package _global_
# What the general recipe and most tuned ones build on.
defaults:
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
