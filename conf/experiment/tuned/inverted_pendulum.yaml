# @package _global_
defaults:
  - tuned/gym
  - _self_

batch:
  episodes_per_update: 4
budget:
  steps: 500000
  updates: null
