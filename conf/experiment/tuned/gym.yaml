# @package _global_
# For an environment that pgrun knows nothing about. Nothing here depends on the scale of its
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
  updates: 2000  # whichever comes first: this one, when episodes are short
