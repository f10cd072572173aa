# @package _global_
defaults:
  - tuned/gym
  - _self_

lr: 5.0e-3
steps: 1000000
updates: null
