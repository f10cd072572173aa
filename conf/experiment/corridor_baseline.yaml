# @package _global_
# Sutton and Barto's figure 13.2. The corridor's observation is always 0, so the critic is a single scalar.
defaults:
  - corridor
  - _self_
  - override /baseline: value

update: per_step
lr: 1.953125e-3  # 2^-9
critic:
  hidden: []
  optimizer: sgd
  lr: 1.5625e-2  # 2^-6
  time_input: false
  normalize_returns: false
