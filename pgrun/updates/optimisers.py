"""Adam and SGD for a whole population, with a learning rate and a step count for each run.

torch's optimisers keep one of each for a whole tensor, and their fused kernels round an element
differently by its position. Here `adam` is plain arithmetic: torch runs it on a GPU's tensors, and
Numba on each of the CPU's numbers, in one pass instead of ten.
"""

import math
from typing import Any

import numpy as np
import torch
from torch import Tensor, sqrt

from pgrun.kernels.link import cpu_kernel, inlined
from pgrun.kernels.matmul import dot_rows
from pgrun.policy.parameters import Parameters
from pgrun.state import State

_BETAS, _EPSILON = (0.9, 0.999), 1e-8


def _column(per_run: np.ndarray, like: Tensor) -> Tensor:
    return torch.as_tensor(per_run.astype(np.float32)[..., None], device=like.device)


class Sgd:
    def __init__(self, parameters: Parameters) -> None:
        self.parameters = parameters

    def step(self, gradient: Tensor, rates: np.ndarray) -> None:
        """Descend `gradient` [runs, size]. A run whose rate is 0 is left exactly as it was."""
        self.parameters.values.sub_(gradient * _column(rates, gradient))

    def state(self) -> State:
        return {}

    def load_state(self, state: State) -> None:
        pass


@inlined
def adam(value: Any, first: Any, second: Any, gradient: Any, factors: Any) -> tuple[Any, Any, Any]:
    """The new value and moments (Kingma and Ba, 2015), with the bias corrections in `factors`."""
    rest1, rest2, size, epsilon = factors
    first = first + rest1 * (gradient - first)
    second = second + rest2 * (gradient * gradient - second)
    return value - size * first / (sqrt(second) + epsilon), first, second


@cpu_kernel
def _advance(powers: np.ndarray, rates: np.ndarray, factors: np.ndarray) -> None:
    """Count a step for each moving run, and work out its factors."""
    for run in range(len(rates)):
        factors[0, run], factors[1, run], factors[2, run], factors[3, run] = 0, 0, 0, 1
        if rates[run] != 0:
            for moment in range(2):
                powers[run, moment] *= _BETAS[moment]
                factors[moment, run] = 1 - _BETAS[moment]
            root = math.sqrt(1 - powers[run, 1])
            factors[2, run] = rates[run] * root / (1 - powers[run, 0])
            factors[3, run] = _EPSILON * root


def _adam_rows(
    values: np.ndarray, moments: np.ndarray, gradient: np.ndarray, factors: np.ndarray
) -> None:
    for run in range(len(values)):
        if factors[2, run] != 0:
            own = factors[0, run], factors[1, run], factors[2, run], factors[3, run]
            value, first, second, slope = (
                values[run],
                moments[0, run],
                moments[1, run],
                gradient[run],
            )
            for i in range(len(value)):
                value[i], first[i], second[i] = adam(value[i], first[i], second[i], slope[i], own)


_adam_kernel = cpu_kernel(_adam_rows, sqrt=math.sqrt)


class Adam(Sgd):
    def __init__(self, parameters: Parameters) -> None:
        super().__init__(parameters)
        values = parameters.values
        self._moments = values.new_zeros(2, *values.shape)
        self._beta_powers = np.ones((len(values), 2))
        self._factors = np.empty((4, len(values)), np.float32)
        self._on_host = (values.numpy(), self._moments.numpy()) if values.is_cpu else None

    def step(self, gradient: Tensor, rates: np.ndarray) -> None:
        _advance(self._beta_powers, rates, self._factors)
        if self._on_host:
            _adam_kernel(*self._on_host, gradient.numpy(), self._factors)
            return
        tensors = self.parameters.values, self._moments[0], self._moments[1]
        for tensor, new in zip(
            tensors, adam(*tensors, gradient, _column(self._factors, gradient)), strict=True
        ):
            tensor.copy_(new)

    def state(self) -> State:
        return {
            "first_moment": self.parameters.compact(self._moments[0]),
            "second_moment": self.parameters.compact(self._moments[1]),
            "beta_powers": torch.from_numpy(self._beta_powers),
        }

    def load_state(self, state: State) -> None:
        self.parameters.expand(state["first_moment"], into=self._moments[0])
        self.parameters.expand(state["second_moment"], into=self._moments[1])
        self._beta_powers[:] = state["beta_powers"].numpy()


OPTIMISERS = {"adam": Adam, "sgd": Sgd}


@cpu_kernel
def _row_norms(flat: np.ndarray, width: int, out: np.ndarray) -> None:
    rows = (flat, 0, width, 1)
    for row in range(len(out)):
        out[row] = math.sqrt(dot_rows(rows, row, rows, row, width))


def norms(gradient: Tensor) -> np.ndarray:
    """[runs]: each run's Euclidean norm."""
    if not gradient.is_cpu:
        return torch.linalg.vector_norm(gradient, dim=1).double().cpu().numpy()
    rows = gradient.numpy()
    _row_norms(rows.ravel(), rows.shape[1], out := np.empty(len(rows)))
    return out


def clipped(gradient: Tensor, limits: np.ndarray) -> Tensor:
    """Shorten each run's gradient to at most its limit."""
    return gradient * _column(limits / np.maximum(norms(gradient), limits), gradient)
