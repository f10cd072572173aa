# @package _global_
# TRPO's update, for any environment. Like the general recipe, it does not depend on units.
defaults:
  - general
  - _self_

update: natural
natural:
  max_kl: 0.01
gamma: 0.995
critic:
  lr: 1.0e-3
  hidden: [64, 64]
  gradient_steps: 128
  minibatches: 16
  gae_lambda: 0.95
batch:
  episodes_per_update: null
  steps_per_update: 2000
budget:
  steps: 1000000
