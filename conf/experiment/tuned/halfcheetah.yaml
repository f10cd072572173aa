# @package _global_
defaults:
  - tuned/base
  - /net: medium
  - _self_

gamma: 0.95
critic:
  lr: 3.0e-3
  hidden: [64, 64]
  gradient_steps: 8
batch:
  episodes_per_update: 2
budget:
  steps: 1500000
