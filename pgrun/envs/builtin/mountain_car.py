"""Mountain Car (Moore, 1990), with three actions or a real-valued force. State: position, velocity."""

import math

import numpy as np

from pgrun.envs.dynamics import Dynamics
from pgrun.kernels.randomness import uniform

GRAVITY, MAX_SPEED, LEFT_WALL, RIGHT_WALL = 0.0025, 0.07, -1.2, 0.6


def reset(state: np.ndarray, rng: np.ndarray) -> None:
    state[0] = uniform(rng, -0.6, -0.4)


def _drive(state: np.ndarray, thrust: float, goal: float) -> bool:
    """Move the car, and say whether it has reached the goal."""
    velocity = state[1] + thrust - GRAVITY * math.cos(3 * state[0])
    velocity = min(max(velocity, -MAX_SPEED), MAX_SPEED)
    state[0] = min(max(state[0] + velocity, LEFT_WALL), RIGHT_WALL)
    state[1] = max(velocity, 0.0) if state[0] == LEFT_WALL else velocity
    return state[0] >= goal and state[1] >= 0


def discrete_step(state: np.ndarray, action: np.ndarray, rng: np.ndarray) -> tuple[float, bool]:
    return -1.0, _drive(state, 0.001 * (action[0] - 1), 0.5)


def continuous_step(state: np.ndarray, action: np.ndarray, rng: np.ndarray) -> tuple[float, bool]:
    arrived = _drive(state, 0.0015 * action[0], 0.45)
    return (100.0 if arrived else 0.0) - 0.1 * action[0] ** 2, arrived


def observe(state: np.ndarray, observation: np.ndarray) -> None:
    observation[0], observation[1] = state[0], state[1]


DISCRETE = Dynamics(reset, discrete_step, observe, state_size=2)
CONTINUOUS = Dynamics(reset, continuous_step, observe, state_size=2)
