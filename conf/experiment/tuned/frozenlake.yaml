# @package _global_
defaults:
  - /experiment/general
  - _self_

batch:
  steps_per_update: 2000
budget:
  steps: 3000000
