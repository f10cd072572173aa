# @package _global_
defaults:
  - /net: small
  - /baseline: value

lr: 5.0e-3
episodes_per_update: 8
episodes: 2000
