# CartPole as the textbooks have it.
id: CartPole-v1
max_episode_steps: 200
solved_at: 195
