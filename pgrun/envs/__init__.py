"""Environments: compiled dynamics, the Gymnasium adapter and spaces. Knows nothing of policies."""

from pgrun.envs.dynamics import Dynamics, register
from pgrun.kernels.randomness import exponential, integer, normal, poisson, uniform

__all__ = ["Dynamics", "exponential", "integer", "normal", "poisson", "register", "uniform"]
