"""Users' code that depends on the types of its arguments, and edits them."""

from typing import ClassVar

import gymnasium as gym
import numpy as np
from gymnasium import spaces


class Shop(gym.Env):
    """Pays the price of the action, up to a limit. Uses up a list as it is made."""

    observation_space, action_space = spaces.Box(0, 1, (1,)), spaces.Discrete(2)
    given: ClassVar[list] = []

    def __init__(self, prices=None, limit=1.0, orders=(), anything=None):
        self.given.append(repr((prices, limit, orders, anything)))
        self.prices, self.limit = prices or {}, limit
        if orders:
            orders.pop()

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        return np.zeros(1, np.float32), {}

    def step(self, action):
        reward = min(self.prices.get(int(action), 0), self.limit)
        return np.zeros(1, np.float32), reward, True, False, {}


class Hungry(gym.Wrapper):
    def __init__(self, env, meals):
        super().__init__(env)
        meals.pop()


gym.register("Shop-v0", Shop)
