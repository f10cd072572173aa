"""Environments: compiled dynamics, the Gymnasium adapter and spaces. Knows nothing of policies."""

from pgrun.envs.dynamics import Dynamics, register
from pgrun.kernels.randomness import integer, normal, uniform

__all__ = ["Dynamics", "integer", "normal", "register", "uniform"]
