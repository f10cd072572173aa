"""`action_scale_lr`: learn the size of each continuous action, whatever its units.

Write an action as a = eᵘ (μ + σ ε), measured from the allowed value that is nearest to 0. At u = 0,

    ∂log π(a)/∂u = ε a/σ − 1

Each update takes a step in u, and folds it into the output layer and log σ, so that u is 0 again.
"""

import math
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from pgrun.config.schema import Settings
from pgrun.kernels.each import PerRun, PerStep, each_run
from pgrun.policy.policy import Policy
from pgrun.updates.objective import Objective
from pgrun.updates.optimisers import Optimiser

_MOST_STDS, _LOG_STD_UNIT, _FORGETTING = 4, 3, 6


class Step(NamedTuple):
    u: np.ndarray  # [runs, dimensions]
    # Observations and returns from when the actions were far larger would swamp later ones. So where
    # the scale clearly shrinks, a run's running moments keep only this share of their weight.
    memory: np.ndarray


@each_run
def scale_slopes(
    actions: PerStep, outputs: PerStep, weights: PerStep, bonus: PerRun[float], sums: PerRun
) -> None:
    """For each dimension: Σ x, Σ x², the Fisher information of u, and the mean square of a.

    x = w ∂log π(a)/∂u + β is a step's share of the objective's slope.
    """
    dims = sums.shape[1]
    for step in range(len(weights)):
        for dim in range(dims):
            action, mean = np.float64(actions[step, dim - dims]), outputs[step, dim - 2 * dims]
            per_std = math.exp(-np.float64(outputs[step, dim - dims]))
            x = weights[step] * ((action - mean) * action * per_std**2 - 1) + bonus
            sums[0, dim] += x
            sums[1, dim] += x * x
            sums[2, dim] += ((mean * per_std) ** 2 + 2) / len(weights)
            sums[3, dim] += action * action / len(weights)


class ActionScale:
    """The scale stays within the bounds. Nor does it shrink below ±1, where doing nothing is a trap."""

    def __init__(self, runs: Sequence[Settings], policy: Policy, optimiser: Optimiser) -> None:
        self._parameters, self._units = policy.network.parameters, optimiser.arrays.units
        self._head, self._log_std = policy.places_of_means(), policy.places_of_log_std()
        self._per_rate = np.array([[(run.action_scale_lr or 0) / run.lr] for run in runs])
        self._least, self._most = policy.actions.scale_limits()
        self._units[:, self._log_std] = _LOG_STD_UNIT

    def measure(self, objective: Objective, outputs: np.ndarray, rates: np.ndarray) -> Step:
        """Also sets the units in which the means take their own next step."""
        terms, sums = objective.terms, np.zeros((len(rates), 4, len(self._log_std)))
        scale_slopes(
            objective.layout, terms.actions, outputs, terms.weights, terms.entropy_bonus, sums
        )
        slope, squares, fisher, mean_square = sums.transpose(1, 0, 2)
        size, std = np.sqrt(mean_square), np.exp(self._parameters[:, self._log_std])
        # A mean that moved by many σ at a time would leave behind all that the batch had tried.
        units = np.minimum(size, _MOST_STDS * std).clip(self._least, self._most)
        self._units[:, self._head] = units[..., None]

        z = np.nan_to_num(slope / np.sqrt(squares))  # the slope in standard errors
        has_room = np.where(z > 0, size < self._most, size > self._least)
        is_free = has_room & (self._least < self._most)
        u = np.where(is_free, self._per_rate * rates[:, None] * z / np.sqrt(fisher), 0)
        return Step(u, np.exp(_FORGETTING * np.where(z < -2, u, 0).mean(1)))

    def take(self, u: np.ndarray) -> None:
        self._parameters[:, self._head] *= np.exp(u)[..., None]
        self._parameters[:, self._log_std] += u
