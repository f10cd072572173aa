# @package _global_
defaults:
  - tuned/base
  - /net: medium
  - _self_

gamma: 0.97
batch:
  episodes_per_update: 16
budget:
  steps: 3000000
