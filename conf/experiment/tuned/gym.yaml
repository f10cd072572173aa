# @package _global_
# For any environment without a tuned recipe.
defaults:
  - /experiment/general
