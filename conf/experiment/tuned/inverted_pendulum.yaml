# @package _global_
defaults:
  - tuned/gym
  - _self_

episodes_per_update: 4
steps: 500000
updates: null
