# @package _global_
# PPO's clipped update, for any environment. Like the general recipe, it does not depend on units.
defaults:
  - natural
  - _self_

update: clipped
clipped:
  max_kl: 0.05
lr: 1.0e-3
gamma: 0.99
