"""Rock-paper-scissors against an opponent who exploits habits: an ordinary Gymnasium class.

The player sees nothing, so any favourite move is punished, and the best policy is uniformly random.

pgrun env=gym env.id=rock_paper_scissors:RockPaperScissors-v0 steps=100000
"""

from typing import Any

import gymnasium as gym
import numpy as np


class RockPaperScissors(gym.Env):
    def __init__(self) -> None:
        self.observation_space = gym.spaces.Discrete(1)
        self.action_space = gym.spaces.Discrete(3)

    def reset(self, *, seed: int | None = None, options: Any = None) -> tuple[int, dict]:
        super().reset(seed=seed)
        self.counts = self.np_random.random(3)  # below 1, so the fractions only break ties
        return 0, {}

    def step(self, action: int) -> tuple[int, float, bool, bool, dict]:
        counter = (int(np.argmax(self.counts)) + 1) % 3
        self.counts[action] += 1
        return 0, (0.0, 1.0, -1.0)[(action - counter) % 3], False, False, {}


gym.register("RockPaperScissors-v0", RockPaperScissors, max_episode_steps=20)
