"""CartPole (Barto, Sutton and Anderson, 1983). State: position, velocity, angle, angular velocity."""

import math
from typing import Any

import gymnasium as gym
import numpy as np
from gymnasium import spaces
from gymnasium.envs.classic_control import CartPoleEnv

from pgrun.envs.dynamics import Dynamics
from pgrun.kernels.randomness import uniform

GRAVITY, FORCE, DT = 9.8, 10.0, 0.02
CART_MASS, POLE_MASS, HALF_LENGTH = 1.0, 0.1, 0.5
MAX_POSITION, MAX_ANGLE = 2.4, math.radians(12)


def reset(state: np.ndarray, rng: np.ndarray) -> None:
    for index in range(4):
        state[index] = uniform(rng, -0.05, 0.05)


def step(state: np.ndarray, action: np.ndarray, rng: np.ndarray) -> tuple[float, bool]:
    velocity, angle, spin = state[1], state[2], state[3]
    sine, cosine = math.sin(angle), math.cos(angle)
    per_mass = 1 / (CART_MASS + POLE_MASS)
    force = FORCE * (2 * action[0] - 1)
    push = (force + POLE_MASS * HALF_LENGTH * spin * spin * sine) * per_mass
    inertia = HALF_LENGTH * (4 / 3 - POLE_MASS * per_mass * cosine * cosine)
    spin_change = (GRAVITY * sine - cosine * push) / inertia

    state[0] += DT * velocity
    state[1] += DT * (push - POLE_MASS * HALF_LENGTH * per_mass * spin_change * cosine)
    state[2] += DT * spin
    state[3] += DT * spin_change
    return 1.0, abs(state[0]) > MAX_POSITION or abs(state[2]) > MAX_ANGLE


def observe(state: np.ndarray, observation: np.ndarray) -> None:
    for index in range(4):
        observation[index] = state[index]


def observe_positions(state: np.ndarray, observation: np.ndarray) -> None:
    observation[0], observation[1] = state[0], state[2]


DYNAMICS = Dynamics(reset, step, observe, state_size=4)
POSITIONS = Dynamics(reset, step, observe_positions, state_size=4)

gym.register(
    "pgrun/CartPolePositions-v0",
    "pgrun.envs.builtin.cartpole:CartPolePositions",
    reward_threshold=475,
    max_episode_steps=500,
)


class CartPolePositions(CartPoleEnv):
    def __init__(self, **options: Any) -> None:
        super().__init__(**options)
        whole: Any = self.observation_space
        self.observation_space = spaces.Box(whole.low[::2], whole.high[::2])

    def reset(self, **options: Any) -> Any:
        observation, info = super().reset(**options)
        return observation[::2].copy(), info

    def step(self, action: Any) -> Any:
        observation, *rest = super().step(action)
        return observation[::2].copy(), *rest
