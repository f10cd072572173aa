# @package _global_
# REINFORCE on CartPole as it is usually taught: no baseline, and one episode for each update.
defaults:
  - /net: small
  - /baseline: none
  - override /env: cartpole_200

gamma: 0.98
lr: 1.0e-3
batch:
  episodes_per_update: 1
budget:
  episodes: 1000
