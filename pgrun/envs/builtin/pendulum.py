"""Pendulum swing-up, with unit mass and length. State: the angle from upright, and its velocity."""

import math

import numpy as np

from pgrun.envs.dynamics import Dynamics
from pgrun.kernels.randomness import uniform

GRAVITY, DT, MAX_SPIN = 10.0, 0.05, 8.0


def wrap_angle(angle: float) -> float:
    return angle - 2 * math.pi * math.floor(angle / (2 * math.pi) + 0.5)


def reset(state: np.ndarray, rng: np.ndarray) -> None:
    state[0] = uniform(rng, -math.pi, math.pi)
    state[1] = uniform(rng, -1.0, 1.0)


def step(state: np.ndarray, action: np.ndarray, rng: np.ndarray) -> tuple[float, bool]:
    angle, spin, torque = state[0], state[1], action[0]
    cost = wrap_angle(angle) ** 2 + 0.1 * spin**2 + 0.001 * torque**2
    spin += DT * (1.5 * GRAVITY * math.sin(angle) + 3 * torque)
    state[1] = min(max(spin, -MAX_SPIN), MAX_SPIN)
    state[0] += DT * state[1]
    return -cost, False


def observe(state: np.ndarray, observation: np.ndarray) -> None:
    observation[0] = math.cos(state[0])
    observation[1] = math.sin(state[0])
    observation[2] = state[1]


DYNAMICS = Dynamics(reset, step, observe, state_size=2)
