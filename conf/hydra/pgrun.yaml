# @package _global_
# How pgrun sets Hydra up. Listed first in config.yaml, so that any later file can override it.
defaults:
  - override /hydra/launcher: pgrun
  - override /hydra/sweeper: pgrun
  - override /hydra/job_logging: none

hydra:
  run:
    dir: outputs/${now:%Y-%m-%d}/${now:%H-%M-%S}
  sweep:
    dir: outputs/${now:%Y-%m-%d}/${now:%H-%M-%S}
    subdir: .
  # Each run's config.yaml already holds its settings, and Hydra would overwrite an existing .hydra/.
  output_subdir: null
