"""Acrobot (Sutton and Barto's equations). State: the two joint angles, then their velocities.

Both links have unit mass, length and moment of inertia, and their mass lies at the midpoint.
"""

import math

import numpy as np

from pgrun.envs.builtin.pendulum import wrap_angle
from pgrun.envs.dynamics import Dynamics
from pgrun.kernels.randomness import uniform

GRAVITY, DT = 9.8, 0.2
MAX_SPINS = (4 * math.pi, 9 * math.pi)

Four = tuple[float, float, float, float]


def reset(state: np.ndarray, rng: np.ndarray) -> None:
    for index in range(4):
        state[index] = uniform(rng, -0.1, 0.1)


def _rates(state: np.ndarray, towards: Four, time: float, torque: float) -> Four:
    """The state's time derivative, at the point `state + time * towards`."""
    shoulder, elbow = state[0] + time * towards[0], state[1] + time * towards[1]
    shoulder_spin, elbow_spin = state[2] + time * towards[2], state[3] + time * towards[3]
    sine, cosine = math.sin(elbow), math.cos(elbow)
    inertia, coupling = 3.5 + cosine, 1.25 + 0.5 * cosine
    elbow_load = 0.5 * GRAVITY * math.sin(shoulder + elbow)
    shoulder_load = (
        1.5 * GRAVITY * math.sin(shoulder)
        + elbow_load
        - sine * elbow_spin * (0.5 * elbow_spin + shoulder_spin)
    )
    elbow_change = (
        torque + coupling / inertia * shoulder_load - 0.5 * shoulder_spin**2 * sine - elbow_load
    ) / (1.25 - coupling**2 / inertia)
    shoulder_change = -(coupling * elbow_change + shoulder_load) / inertia
    return shoulder_spin, elbow_spin, shoulder_change, elbow_change


def step(state: np.ndarray, action: np.ndarray, rng: np.ndarray) -> tuple[float, bool]:
    torque = action[0] - 1
    # One step of fourth-order Runge-Kutta.
    k1 = _rates(state, (0.0, 0.0, 0.0, 0.0), 0.0, torque)
    k2 = _rates(state, k1, DT / 2, torque)
    k3 = _rates(state, k2, DT / 2, torque)
    k4 = _rates(state, k3, DT, torque)
    for index in range(4):
        state[index] += DT / 6 * (k1[index] + 2 * k2[index] + 2 * k3[index] + k4[index])
    for joint in range(2):
        state[joint] = wrap_angle(state[joint])
        state[2 + joint] = min(max(state[2 + joint], -MAX_SPINS[joint]), MAX_SPINS[joint])
    raised = -math.cos(state[0]) - math.cos(state[0] + state[1]) > 1
    return (0.0 if raised else -1.0), raised


def observe(state: np.ndarray, observation: np.ndarray) -> None:
    for joint in range(2):
        observation[2 * joint] = math.cos(state[joint])
        observation[2 * joint + 1] = math.sin(state[joint])
        observation[4 + joint] = state[2 + joint]


DYNAMICS = Dynamics(reset, step, observe, state_size=4)
