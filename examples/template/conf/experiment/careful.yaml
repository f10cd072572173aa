# @package _global_
# A recipe picks a network and a baseline, may pick an environment, and sets a batch size and a budget.
defaults:
  - /net: tiny
  - /baseline: leave_one_out
  - override /env: maze

lr: 1.0e-2
episodes_per_update: 16
episodes: 1600
eval_every: 400
