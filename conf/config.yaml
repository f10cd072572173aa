# Every setting, at its plainest. A recipe in experiment/ changes some; what you type beats both.
# docs/settings.md explains each.
defaults:
  - hydra/pgrun
  - _self_
  - env: cartpole
  - experiment: tuned/${env}

seed: 0
num_seeds: 1

env:
  id: null
  kwargs: {}
  wrappers: []
  max_episode_steps: null  # the registered limit, if any
  solved_at: null  # the registered threshold, if any
  compiled: true
  action_mask: false
  stateless: null  # true only for environments that pgrun knows
  log_info: []

net:
  _target_: null
  compiled: true
init:
  std: 1.0
  output_scale: 1.0
  bias: null
  from: null  # a run whose policy this one starts from
  checkpoint: last

gamma: 0.99
lr: 1.0e-3
returns: to_go
baseline:
  _target_: null
critic:
  lr: 1.0e-2
  hidden: [64]
  gradient_steps: 1
  minibatches: 1
  gae_lambda: 1.0
  bootstrap: false
  optimizer: adam
  time_input: true
  normalize_returns: true
optimizer: adam
update: batch
natural:
  max_kl: 0.015
  cg_steps: 10
  damping: 0.1
clipped:
  epochs: 10
  minibatches: 16
  epsilon: 0.2
  max_kl: null
episodes_per_update: null
steps_per_update: null
# A recipe's `batch` and `budget` apply only if none of their keys is set at the top level.
batch:
  episodes_per_update: 8
shared_start: false
group_size: null

entropy_bonus: 0.0
normalize_advantages: false
normalize_observations: false
clip_grad_norm: null
lr_decay: false
loss:
  _target_: null
weights:
  _target_: null

episodes: null
steps: null
updates: null
budget: {}
stop_at: null
eval_every: null
eval_episodes: 10

device: auto
cores: null  # all that the process may use
checkpoint_seconds: 30
plot: true
output_dir: null
