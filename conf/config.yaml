# Every setting's default. A recipe in experiment/ overrides some, and the command line overrides both.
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
  max_episode_steps: null  # null uses the limit that the environment registers, if any
  solved_at: null  # null uses the reward threshold that the environment registers, if any
  compiled: true
  action_mask: false  # true, or the name of the key or method that holds the mask
  stateless: null  # true if episodes share no state; null assumes so only where pgrun knows it
  log_info: []

net:
  _target_: null
  compiled: true
init:
  std: 1.0
  output_scale: 1.0
  bias: null
  from: null  # the directory of a run whose policy this run starts from
  checkpoint: last
  reset_std: false  # true starts that policy at init.std again. Typing init.std sets it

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
# Recipes put their batch size under `batch` and their training length under `budget`. Each section
# is ignored if one of its keys, such as `episodes`, is set at the top level.
batch:
  episodes_per_update: 8
shared_start: false
group_size: null

entropy_bonus: 0.0
normalize_advantages: false
normalize_observations: false
clip_grad_norm: null
lr_decay: false
schedule: {}  # such as {entropy_bonus: [0.05, 0]}
split_long_batches: false
action_scale_lr: null
table_decay: 0.0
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
cores: null  # null uses every core available to the process
checkpoint_seconds: 30
plot: true
output_dir: null
