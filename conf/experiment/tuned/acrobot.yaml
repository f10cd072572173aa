# @package _global_
defaults:
  - /net: medium
  # Until an episode reaches the goal, all returns are equal and this baseline gives no gradient. A
  # critic's errors would give one, and a quarter of the seeds would stop exploring.
  - /baseline: leave_one_out

init:
  output_scale: 0.1
lr: 5.0e-3
lr_decay: true
normalize_advantages: true
batch:
  episodes_per_update: 16
budget:
  steps: 1000000
