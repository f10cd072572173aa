# @package _global_
# How pgrun sets Hydra up. Listed first in config.yaml, so that any later file can override it.
defaults:
  - override /hydra/sweeper: pgrun
  - override /hydra/launcher: pgrun
  - override /hydra/job_logging: none

hydra:
  run:
    dir: outputs/${now:%Y-%m-%d}/${now:%H-%M-%S}
  sweep:
    dir: outputs/${now:%Y-%m-%d}/${now:%H-%M-%S}
    subdir: .
  # Each run's config.yaml says more than .hydra/ would, and Hydra rewrites .hydra/ unasked.
  output_subdir: null
