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


class Board(gym.Env[np.ndarray, int]):
    """A 7×7×3 view of small whole numbers, as MiniGrid gives. Pays for turning towards the goal."""

    observation_space = gym.spaces.Box(0, 255, (7, 7, 3), np.uint8)
    action_space = gym.spaces.Discrete(7)

    def reset(self, *, seed: int | None = None, options: Any = None) -> Any:
        super().reset(seed=seed)
        self._views = self.np_random.integers(0, 3, (100, 7, 7, 3), np.uint8)
        self._goals, self._t = self.np_random.integers(0, 7, (100, 2)), 0
        self._views[np.arange(100), *self._goals.T, 0] = 8
        return self._views[0], {}

    def step(self, action: int) -> Any:
        reward = float(action == self._goals[self._t, 1])
        self._t += 1
        return self._views[self._t], reward, False, self._t == 99, {}
