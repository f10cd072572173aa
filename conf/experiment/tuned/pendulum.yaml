# @package _global_
defaults:
  - tuned/gym
  - _self_

gamma: 0.97
episodes_per_update: 16
steps: 3000000
updates: null
