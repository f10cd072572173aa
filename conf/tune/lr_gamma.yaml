# @package _global_
# pgrun -m +tune=lr_gamma num_seeds=8
# Optuna maximises the mean final_return over the seeds. Each batch of trials trains together.
defaults:
  - override /hydra/sweeper: optuna

hydra:
  sweeper:
    direction: maximize
    n_trials: 32
    n_jobs: 8  # trials in a batch
    sampler:
      seed: 0
    params:
      lr: tag(log, interval(1e-4, 1e-1))
      gamma: interval(0.9, 1.0)
