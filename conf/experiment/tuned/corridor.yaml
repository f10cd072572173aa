# @package _global_
defaults:
  - /net: linear
  - /baseline: leave_one_out

gamma: 1.0
lr: 1.0e-2
lr_decay: true
episodes_per_update: 16
episodes: 8000
