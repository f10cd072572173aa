"""The short corridor of Sutton and Barto's example 13.1. State: the cell, 0 to 3.

All cells look alike, and cell 1 swaps left and right, so the best policy is random: it goes right
with probability 2 - sqrt(2), for an expected return of -11.657.
"""

import numpy as np
from gymnasium import spaces

from pgrun.envs.dynamics import Dynamics, register

SWAPPED, GOAL = 1, 3


def reset(state: np.ndarray, rng: np.ndarray) -> None:
    state[0] = 0


def step(state: np.ndarray, action: np.ndarray, rng: np.ndarray) -> tuple[float, bool]:
    move = 2 * action[0] - 1
    state[0] = max(state[0] + (-move if state[0] == SWAPPED else move), 0.0)
    return -1.0, state[0] == GOAL


def observe(state: np.ndarray, observation: np.ndarray) -> None:
    # Always 0, so a linear network is its biases alone. A 1 would double the step size.
    observation[0] = 0


register(
    "pgrun/ShortCorridor-v0",
    Dynamics(reset, step, observe, state_size=1),
    spaces.Box(0, 1, (1,)),
    spaces.Discrete(2),
    max_episode_steps=1000,
)
