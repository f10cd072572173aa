# @package _global_
# The classic teaching recipe, with nothing added.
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
