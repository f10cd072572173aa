"""Dynamics in the one form that the episode loop calls, whichever way they were written."""

from typing import Any, NamedTuple

import numpy as np
from gymnasium import spaces

from pgrun.envs.dynamics import Dynamics, as_record
from pgrun.kernels.link import Function, inlined


class Adapted(NamedTuple):
    """Each function takes `parameters` first, as plain bytes, so that its type never varies."""

    functions: dict[str, Function]  # reset, step, observe and mask
    parameters: np.ndarray


def adapt(dynamics: Dynamics, observation_space: spaces.Space[Any]) -> Adapted:
    record = as_record(dynamics.parameters or {"unused": 0})
    functions = {
        name: _passing(function, record.dtype) if dynamics.parameters else _dropping(function)
        for name in ("reset", "step", "observe", "mask")
        if (function := getattr(dynamics, name))
    }
    if isinstance(observation_space, spaces.Discrete):
        functions["observe"] = _one_hot(functions["observe"], int(observation_space.start))
    return Adapted({"mask": _allow_all} | functions, record.view(np.uint8))


def _passing(function: Function, dtype: np.dtype[Any]) -> Function:
    @inlined
    def call(parameters: np.ndarray, *arrays: np.ndarray) -> Any:
        return function(*(arrays + (parameters.view(dtype)[0],)))  # noqa: RUF005 (for Numba)

    return call


def _dropping(function: Function) -> Function:
    @inlined
    def call(parameters: np.ndarray, *arrays: np.ndarray) -> Any:
        return function(*arrays)

    return call


def _one_hot(observe: Function, start: int) -> Function:
    @inlined
    def call(parameters: np.ndarray, state: np.ndarray, observation: np.ndarray) -> None:
        observe(parameters, state, observation[:1])
        index, observation[0] = observation[0] - start, 0
        if not (0 <= index < len(observation) and index == int(index)):
            raise ValueError("observe wrote a number that is not in the Discrete observation space")
        observation[int(index)] = 1

    return call


@inlined
def _allow_all(parameters: np.ndarray, state: np.ndarray, allowed: np.ndarray) -> None:
    pass
