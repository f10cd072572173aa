# @package _global_
# PPO's clipped update, for any environment. No setting depends on the scale of rewards or observations.
defaults:
  - natural
  - _self_

update: clipped
clipped:
  max_kl: 0.05
lr: 1.0e-3
gamma: 0.99
