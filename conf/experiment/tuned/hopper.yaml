# @package _global_
defaults:
  - tuned/base
  - /net: medium
  - _self_

gamma: 0.998
lr: 1.5e-3
critic:
  lr: 3.0e-3
  hidden: [64, 64]
  gradient_steps: 16
batch:
  episodes_per_update: null
  steps_per_update: 4000
budget:
  steps: 1500000
