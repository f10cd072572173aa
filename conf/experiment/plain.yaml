# @package _global_
# REINFORCE with no baseline and no extras, for any environment. Use it to compare settings.
defaults:
  - /net: medium
  - /baseline: none

batch:
  episodes_per_update: 8
budget:
  episodes: 2000
