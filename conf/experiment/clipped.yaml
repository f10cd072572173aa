# @package _global_
# Clipped passes over each batch (PPO) for any environment. Nothing here depends on its scale.
defaults:
  - natural
  - _self_

update: clipped
clipped:
  max_kl: 0.05
lr: 1.0e-3
gamma: 0.99
