id: my_envs:Maze-v0
kwargs:
  size: 5
solved_at: -8
