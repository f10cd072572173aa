# @package _global_
defaults:
  - /experiment/general
  - _self_

budget:
  steps: 1000000
