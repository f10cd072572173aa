"""The part of a GRU that must go step by step through an episode, where torch is slow.

With the input's share of each gate already in x = W_i s + b_i, and u = W_h h + b_h:

    r = σ(x_r + u_r)     z = σ(x_z + u_z)     n = tanh(x_n + r u_n)     h′ = (1 − z) n + z h

Arrays with an entry for each gate hold r, z and n side by side, as torch's do.
"""

import math
from typing import NamedTuple

import numpy as np

from pgrun.kernels.each import PerStep, each_episode, each_run
from pgrun.kernels.link import inlined


@inlined
def _add_weighted_rows(vector: np.ndarray, matrix: np.ndarray, out: np.ndarray) -> None:
    for row in range(len(vector)):
        factor, weights = vector[row], matrix[row]
        for column in range(len(out)):
            out[column] += factor * weights[column]


@inlined
def _sigmoid(x: np.float32) -> np.float32:
    return np.float32(1) / (np.float32(1) + np.float32(math.exp(-x)))


@inlined
def _affine(
    vector: np.ndarray, transposed: np.ndarray, biases: np.ndarray, out: np.ndarray
) -> None:
    for column in range(len(out)):
        out[column] = biases[column]
    _add_weighted_rows(vector, transposed, out)


@each_run
def linear(inputs: PerStep, transposed: np.ndarray, biases: np.ndarray, outputs: PerStep) -> None:
    for row in range(len(inputs)):
        _affine(inputs[row], transposed, biases, outputs[row])


class Unrolled(NamedTuple):
    before: PerStep  # h. The caller gives each episode's first
    after: PerStep  # h′
    z: PerStep
    by_u: PerStep  # ∂h′/∂u


@each_episode
def unroll(
    x: PerStep, transposed: np.ndarray, biases: np.ndarray, u: np.ndarray, steps: Unrolled
) -> None:
    """Fills in `steps`. `u` is room to work in."""
    size = steps.before.shape[1]
    for t in range(len(x)):
        h, by_u = steps.before[t], steps.by_u[t]
        if t > 0:
            for i in range(size):
                h[i] = steps.after[t - 1, i]
        _affine(h, transposed, biases, u)
        for i in range(size):
            r, z = _sigmoid(x[t, i] + u[i]), _sigmoid(x[t, size + i] + u[size + i])
            n = math.tanh(x[t, 2 * size + i] + r * u[2 * size + i])
            steps.after[t, i], steps.z[t, i] = (1 - z) * n + z * h[i], z
            by_u[2 * size + i] = (1 - z) * (1 - n * n) * r
            by_u[size + i] = (h[i] - n) * z * (1 - z)
            by_u[i] = by_u[2 * size + i] * u[2 * size + i] * (1 - r)


@each_episode
def carry_forward(
    steps: Unrolled, transposed: np.ndarray, du: np.ndarray, changes: PerStep
) -> None:
    """Each step's memory also changes through the one before: dh′ += z dh + ∂h′/∂u W_h dh."""
    size = changes.shape[1]
    for t in range(1, len(changes)):
        for k in range(len(du)):
            du[k] = 0
        _add_weighted_rows(changes[t - 1], transposed, du)
        for i in range(size):
            changes[t, i] += steps.z[t, i] * changes[t - 1, i]
            for k in range(i, 3 * size, size):
                changes[t, i] += steps.by_u[t, k] * du[k]


@each_episode
def carry_back(steps: Unrolled, weights: np.ndarray, du: np.ndarray, slopes: PerStep) -> None:
    """The transpose of `carry_forward`: backpropagation through time."""
    size = slopes.shape[1]
    for t in range(len(slopes) - 1, 0, -1):
        for i in range(size):
            slopes[t - 1, i] += steps.z[t, i] * slopes[t, i]
            for k in range(i, 3 * size, size):
                du[k] = steps.by_u[t, k] * slopes[t, i]
        _add_weighted_rows(du, weights, slopes[t - 1])
