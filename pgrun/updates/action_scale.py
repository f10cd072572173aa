"""`action_scale_lr`: learn the size of each continuous action, whatever its units.

Write an action as a = eᵘ (μ + σ ε), measured from the allowed value that is nearest to 0. At u = 0,

    ∂log π(a)/∂u = ε a/σ − 1

Each update takes a step in u, and folds it into the output layer and log σ, so that u is 0 again.
"""

import functools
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
# The floor under σ, as a share of the actions' size, and how fast σ rises to it, as a multiple of lr.
_LEAST_STD, _RISE = 0.2, 10


class Step(NamedTuple):
    """The first three are [runs, dimensions]."""

    u: np.ndarray
    shift: np.ndarray  # of means that have all left the bounds, where no action tells them anything
    least_std: np.ndarray  # a σ that is tiny beside the action would hide the slope of its scale
    # Observations and returns from when the actions were far larger would swamp later ones. So where
    # the scale clearly shrinks, a run's running moments keep only this share of their weight.
    memory: np.ndarray


@each_run
def scale_slopes(
    actions: PerStep, outputs: PerStep, weights: PerStep, bonus: PerRun[float], sums: PerRun
) -> None:
    """For each dimension: Σ x, Σ x², the Fisher information of u, the mean square of a, and μ's range.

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
            sums[4, dim] = min(sums[4, dim], mean) if step else mean
            sums[5, dim] = max(sums[5, dim], mean) if step else mean


class ActionScale:
    """The scale stays within the bounds. Nor does it shrink below ±1, where doing nothing is a trap."""

    def __init__(self, runs: Sequence[Settings], policy: Policy, optimiser: Optimiser) -> None:
        self._parameters, self._units = policy.network.parameters, optimiser.arrays.units
        self._head, self._log_std = policy.places_of_means(), policy.places_of_log_std()
        self._lr, self._actions = np.array([[run.lr] for run in runs]), policy.actions
        self._scale_lr = np.array([[run.action_scale_lr] for run in runs])
        self._units[:, self._log_std] = _LOG_STD_UNIT

    @functools.cached_property
    def _limits(self) -> tuple[np.ndarray, ...]:
        """Not before training, since a saved policy brings its own."""
        return *self._actions.scale_limits(), *self._actions.bounds_of_draws()

    def measure(self, objective: Objective, outputs: np.ndarray, rates: np.ndarray) -> Step:
        """Also sets the units in which the means take their own next step."""
        terms, sums = objective.terms, np.zeros((len(rates), 6, len(self._log_std)))
        scale_slopes(
            objective.layout, terms.actions, outputs, terms.weights, terms.entropy_bonus, sums
        )
        slope, squares, fisher, mean_square, lowest, highest = sums.transpose(1, 0, 2)
        size, std = np.sqrt(mean_square), np.exp(self._parameters[:, self._log_std])
        (least, most, low, high), decay = self._limits, rates[:, None] / self._lr
        # A mean that moved by many σ at a time would leave behind all that the batch had tried.
        units = np.minimum(size, _MOST_STDS * std).clip(least, most)
        self._units[:, self._head] = units[..., None]

        z = np.nan_to_num(slope / np.sqrt(squares))  # the slope in standard errors
        has_room = np.where(z > 0, size < most, size > least)
        is_free = has_room & (least < most)
        u = np.where(is_free, self._scale_lr * decay * z / np.sqrt(fisher), 0)
        shift = (low - std - highest).clip(min=0) + (high + std - lowest).clip(max=0)
        least_std = _LEAST_STD * np.minimum(size, most) * decay
        least_std = np.minimum(least_std, std * np.exp(_RISE * rates[:, None]))
        has_played = objective.layout.counts[:, None] > 0
        return Step(
            u, shift * has_played, least_std, np.exp(_FORGETTING * np.where(z < -2, u, 0).mean(1))
        )

    @np.errstate(divide="ignore")
    def take(self, step: Step) -> None:
        parameters = self._parameters
        parameters[:, self._head[:, -1]] += step.shift
        parameters[:, self._head] *= np.exp(step.u)[..., None]
        log_std = np.maximum(parameters[:, self._log_std], np.log(step.least_std))
        parameters[:, self._log_std] = log_std + step.u
