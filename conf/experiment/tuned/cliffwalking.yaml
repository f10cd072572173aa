# @package _global_
defaults:
  - /experiment/general
  - _self_

# Without much exploring, the policy settles for the safe path, far from the edge.
entropy_bonus: 0.2
table_decay: 0.002
critic:
  lr: 0.03
budget:
  steps: 2000000
