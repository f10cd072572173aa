"""Adam and SGD, with gradient clipping. Each run has its own rate and its own count of steps."""

import math
from typing import NamedTuple

import numpy as np

from pgrun.kernels.each import Layout, PerRun, each_run
from pgrun.kernels.simd import aligned_zeros, dot_rows, matrix
from pgrun.policy.network import Network
from pgrun.state import State

BETA_1, BETA_2, EPSILON = 0.9, 0.999, 1e-8


class OptimiserArrays(NamedTuple):
    parameters: PerRun
    max_norm: PerRun  # 0 for no clipping
    units: PerRun  # the size in which each parameter is measured, or empty if all are 1
    # Adam's. They are empty for SGD.
    first_moment: PerRun
    second_moment: PerRun
    beta_powers: PerRun  # β₁ and β₂, raised to the number of steps


def dot(first: np.ndarray, second: np.ndarray) -> float:
    return dot_rows(matrix(first, 0, 0, 1), 0, matrix(second, 0, 0, 1), 0, len(first))


def ascend(arrays: OptimiserArrays, gradient: PerRun, rate: PerRun[float]) -> None:
    """One step up the gradient g. SGD is θ += α g. Adam (Kingma and Ba, 2015) is

    m += (1 − β₁)(g − m)    v += (1 − β₂)(g² − v)    θ += α m̂ / (√v̂ + ε)

    where m̂ = m / (1 − β₁ⁿ) and v̂ = v / (1 − β₂ⁿ) at the nth step.
    """
    theta, m, v, units = arrays.parameters, arrays.first_moment, arrays.second_moment, arrays.units
    clip = np.float32(
        min(arrays.max_norm / math.sqrt(dot(gradient, gradient)), 1) if arrays.max_norm else 1
    )
    if not len(m):
        for i in range(len(theta)):
            unit = units[i] if len(units) else np.float32(1)
            theta[i] += np.float32(rate) * (clip * gradient[i]) * unit * unit
        return
    powers = arrays.beta_powers
    powers[0], powers[1] = powers[0] * BETA_1, powers[1] * BETA_2
    root = math.sqrt(1 - powers[1])  # the corrections, moved out of the loop
    size, epsilon = np.float32(rate * root / (1 - powers[0])), np.float32(EPSILON * root)
    for i in range(len(theta)):
        unit = units[i] if len(units) else np.float32(1)
        g = clip * gradient[i] * unit
        m[i] += np.float32(1 - BETA_1) * (g - m[i])
        v[i] += np.float32(1 - BETA_2) * (g * g - v[i])
        theta[i] += size * m[i] / (np.sqrt(v[i]) + epsilon) * unit


_ascend = each_run(ascend)


@each_run
def _dots(first: PerRun, second: PerRun, result: PerRun) -> None:
    result[0] = dot(first, second)


def dots(first: np.ndarray, second: np.ndarray, layout: Layout) -> np.ndarray:
    """[runs]: the dot product of each run's two vectors of parameters."""
    return _dots(layout, first, second, np.zeros((len(first), 1))).reshape(-1)


@each_run
def _norms(gradient: PerRun, result: PerRun) -> None:
    result[0] = math.sqrt(np.float64(dot(gradient, gradient)))


def norms(gradient: np.ndarray, layout: Layout) -> np.ndarray:
    return _norms(layout, gradient, np.zeros((len(gradient), 1))).reshape(-1)


class Optimiser:
    def __init__(
        self,
        kind: str,
        network: Network,
        max_norms: np.ndarray | None = None,
        has_units: bool = False,
    ) -> None:
        self._is_adam, self._columns = kind == "adam", network.columns
        runs, size = network.parameters.shape
        self.arrays = OptimiserArrays(
            network.parameters,
            np.zeros(runs) if max_norms is None else max_norms,
            np.ones((runs, size * has_units), np.float32),
            aligned_zeros(runs, size * self._is_adam),
            aligned_zeros(runs, size * self._is_adam),
            np.ones((runs, 2)),
        )

    def ascend(self, gradient: np.ndarray, layout: Layout, rates: np.ndarray) -> None:
        """Only the runs that have episodes in `layout` move."""
        _ascend(layout, self.arrays, gradient, rates)

    def state(self) -> State:
        """As torch keeps it, for the loss's gradient −g."""
        if not self._is_adam:
            return {}
        return {
            "first_moment": -self.arrays.first_moment.take(self._columns, 1),
            "second_moment": self.arrays.second_moment.take(self._columns, 1),
            "beta_powers": self.arrays.beta_powers,
        }

    def load_state(self, state: State) -> None:
        if self._is_adam:
            self.arrays.first_moment[:, self._columns] = -state["first_moment"]
            self.arrays.second_moment[:, self._columns] = state["second_moment"]
            self.arrays.beta_powers[:] = state["beta_powers"]
