# @package _global_
defaults:
  - tuned/base
  - /net: medium
  - _self_

batch:
  episodes_per_update: 4
budget:
  steps: 500000
