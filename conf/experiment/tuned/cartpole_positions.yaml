# @package _global_
defaults:
  - /net: gru
  - /baseline: value

net:
  hidden: [32]
init:
  output_scale: 0.1
gamma: 0.97
lr: 5.0e-3
clip_grad_norm: 5.0
critic:
  gradient_steps: 4
normalize_advantages: true
normalize_observations: true
lr_decay: true
batch:
  episodes_per_update: 24
budget:
  steps: 600000
