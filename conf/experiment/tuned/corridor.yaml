# @package _global_
defaults:
  - /net: linear
  - /baseline: leave_one_out

gamma: 1.0
lr: 1.0e-2
lr_decay: true
batch:
  episodes_per_update: 16
budget:
  episodes: 8000
