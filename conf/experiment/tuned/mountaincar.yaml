# @package _global_
defaults:
  - /experiment/general
  - _self_

# Random actions never reach the flag. With large steps the policy wanders until it swings the car,
# and the bonus keeps it from settling before then.
lr: 0.01
entropy_bonus: 0.02
budget:
  steps: 2000000
