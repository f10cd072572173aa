# @package _global_
defaults:
  - /net: small
  - /baseline: value

lr: 3.0e-3
normalize_observations: true
lr_decay: true
batch:
  episodes_per_update: 8
budget:
  episodes: 2000
