"""84×84×3 images that cost almost nothing to make, so that a timing measures the learner."""

from typing import Any

import gymnasium as gym
import numpy as np


class Pixels(gym.Env[np.ndarray, int]):
    """Pays for naming the quarter of a noisy picture in which a bright square lies."""

    observation_space = gym.spaces.Box(0, 255, (84, 84, 3), np.uint8)
    action_space = gym.spaces.Discrete(4)

    def __init__(self, render_mode: str | None = None) -> None:
        self.render_mode = render_mode

    def reset(self, *, seed: int | None = None, options: Any = None) -> Any:
        super().reset(seed=seed)
        self._background = self.np_random.integers(0, 64, (84, 84, 3), np.uint8)
        return self._picture(), {}

    def step(self, action: int) -> Any:
        reward = float(action == self._quarter)
        return self._picture(), reward, False, False, {}

    def _picture(self) -> np.ndarray:
        row, column = self.np_random.integers(0, 12, 2) * 7
        picture, self._quarter = self._background.copy(), 2 * (row >= 42) + (column >= 42)
        picture[row : row + 7, column : column + 7] = 255
        return picture


gym.register("Pixels-v0", Pixels, max_episode_steps=1000)
