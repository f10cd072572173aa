# @package _global_
# Natural-gradient steps (TRPO) for any environment. Nothing here depends on its scale.
defaults:
  - tuned/gym
  - _self_

update: natural
gamma: 0.995
critic:
  lr: 3.0e-3
  hidden: [64, 64]
  gradient_steps: 24
  gae_lambda: 0.97
batch:
  episodes_per_update: null
  steps_per_update: 4000
budget:
  steps: 1000000
  updates: null
