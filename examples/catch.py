"""Catch a falling ball: an environment written as plain functions, which pgrun compiles.

pgrun env=gym env.id=catch:Catch-v0
"""

import numpy as np
from gymnasium import spaces

from pgrun.envs import Dynamics, integer, register

ROWS, COLUMNS = 10, 5
BALL_ROW, BALL_COLUMN, PADDLE = range(3)


def reset(state: np.ndarray, rng: np.ndarray) -> None:
    state[BALL_COLUMN] = integer(rng, COLUMNS)
    state[PADDLE] = COLUMNS // 2


def step(state: np.ndarray, action: np.ndarray, rng: np.ndarray) -> tuple[float, bool]:
    state[PADDLE] = min(max(state[PADDLE] + action[0], 0), COLUMNS - 1)
    state[BALL_ROW] += 1
    if state[BALL_ROW] < ROWS - 1:
        return 0.0, False
    return (1.0 if state[PADDLE] == state[BALL_COLUMN] else -1.0), True


def observe(state: np.ndarray, observation: np.ndarray) -> None:
    """A picture of the board, flattened row by row. It starts out as zeros."""
    observation[int(state[BALL_ROW] * COLUMNS + state[BALL_COLUMN])] = 1
    observation[int((ROWS - 1) * COLUMNS + state[PADDLE])] = 1


register(
    "Catch-v0",
    Dynamics(reset, step, observe, state_size=3),
    observation_space=spaces.Box(0, 1, (ROWS, COLUMNS)),
    action_space=spaces.Discrete(3, start=-1),
    reward_threshold=0.9,
)
