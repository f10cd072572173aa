# @package _global_
# Sutton and Barto's figure 13.1.
defaults:
  - /net: linear
  - /baseline: none
  - override /env: corridor

init:
  bias: [1.4722194895832201, -1.4722194895832201]  # ±ln(19)/2, so P(right) = 0.05
optimizer: sgd
lr: 1.220703125e-4  # 2^-13
gamma: 1.0
batch:
  episodes_per_update: 1
budget:
  episodes: 1000
