# @package _global_
# REINFORCE with no baseline and no extras, for any environment: neutral ground for comparisons.
defaults:
  - /net: medium
  - /baseline: none

episodes_per_update: 8
episodes: 2000
