"""One-step episodes that cost almost nothing, so that a timing measures pgrun's own work for each."""

from typing import Any

import gymnasium as gym
import numpy as np


class Lever(gym.Env[np.ndarray, int]):
    """It has nothing to seed, and so spares itself the generator that Gymnasium's reset would make."""

    observation_space = gym.spaces.Box(0, 1, (4,), np.float32)
    action_space = gym.spaces.Discrete(2)
    _view = np.ones(4, np.float32)

    def reset(self, *, seed: int | None = None, options: Any = None) -> Any:
        return self._view, {}

    def step(self, action: int) -> Any:
        return self._view, float(action), True, False, {}


class Levers(Lever):
    """Many actions, and no end but a limit."""

    action_space = gym.spaces.Discrete(90)

    def step(self, action: int) -> Any:
        return self._view, float(action % 7 == 3), False, False, {}
