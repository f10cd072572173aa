# @package _global_
# Monte Carlo REINFORCE for any environment. No setting depends on the length of episodes, or on the
# units of observations, actions or rewards.
defaults:
  - tuned/base
  - /net: auto
  - _self_

critic:
  lr: 3.0e-3
  gradient_steps: 16
  minibatches: 4
split_long_batches: true
action_scale_lr: 0.1
table_decay: 0.015
batch:
  steps_per_update: 600
  episodes_per_update: 8  # instead, if the budget is in episodes or the estimator compares them
budget:
  steps: 500000
