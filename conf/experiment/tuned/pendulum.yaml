# @package _global_
defaults:
  - tuned/gym
  - _self_

gamma: 0.97
batch:
  episodes_per_update: 16
budget:
  steps: 3000000
  updates: null
