# CartPole with the episode limit and reward threshold of CartPole-v0, as many courses use it.
id: CartPole-v1
max_episode_steps: 200
solved_at: 195
