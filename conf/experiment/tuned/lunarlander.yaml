# @package _global_
defaults:
  - tuned/base
  - /net: medium
  - _self_

critic:
  gradient_steps: 8
batch:
  episodes_per_update: null
  steps_per_update: 2000
budget:
  steps: 2000000
