"""A starting point for your own environment. From this folder:

pgrun --config-dir conf env=maze
pgrun --config-dir conf -m experiment=careful env.kwargs.size=4,6 num_seeds=5
"""

from typing import Any

import gymnasium as gym
import numpy as np

MOVES = np.array([(-1, 0), (1, 0), (0, -1), (0, 1)])


class Maze(gym.Env):
    """Walk from a random cell of the top row to the far corner, around a pillar. Each step costs 1."""

    def __init__(self, size: int = 5) -> None:
        self.size = size
        self.observation_space = gym.spaces.MultiDiscrete([size, size])
        self.action_space = gym.spaces.Discrete(len(MOVES))

    def reset(self, *, seed: int | None = None, options: Any = None) -> tuple[np.ndarray, dict]:
        super().reset(seed=seed)
        self.cell = np.array([0, self.np_random.integers(self.size)])
        return self.cell, {}

    def step(self, action: int) -> tuple[np.ndarray, float, bool, bool, dict]:
        target = (self.cell + MOVES[action]).clip(0, self.size - 1)
        if (target != self.size // 2).any():
            self.cell = target
        return self.cell, -1.0, bool((self.cell == self.size - 1).all()), False, {}


gym.register("Maze-v0", Maze, max_episode_steps=100)
