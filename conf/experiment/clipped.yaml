# @package _global_
# Clipped passes over each batch (PPO) for any environment. Nothing here depends on its scale.
defaults:
  - natural
  - _self_

update: clipped
lr: 3.0e-4
gamma: 0.99
critic:
  gae_lambda: 0.95
batch:
  steps_per_update: 2000
