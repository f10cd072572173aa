"""`update=natural`: a step along F⁻¹g that changes the policy by a set KL (TRPO; Schulman et al., 2015)."""

from collections.abc import Callable, Sequence

import numpy as np

from pgrun.config.schema import Settings
from pgrun.kernels.each import Layout
from pgrun.policy.distribution import mean_kl, times_curvature
from pgrun.policy.network import Linearised
from pgrun.updates.batch import BatchUpdate
from pgrun.updates.objective import Objective
from pgrun.updates.optimisers import Optimiser, dots, norms

_TRIES, _AIMED_TRIES = 10, 3


def fisher_product(objective: Objective, at: Linearised, vector: np.ndarray) -> np.ndarray:
    """F v = Jᵀ M J v, where J is the network's Jacobian and M the KL's curvature in its outputs."""
    terms, changes = objective.terms, at.jvp(vector)
    times_curvature(objective.layout, terms.options, terms.allowed, at.outputs, changes)
    return at.vjp(changes)


def conjugate_gradients(
    product: Callable[[np.ndarray], np.ndarray], target: np.ndarray, layout: Layout, steps: int
) -> np.ndarray:
    """For each run, an x with `product(x)` near `target`."""
    x, residual, direction = np.zeros_like(target), target, target
    remaining = dots(residual, residual, layout)
    for _ in range(steps):
        image = product(direction)
        distance = _ratio(remaining * (remaining > 1e-12), dots(direction, image, layout))
        x, residual = x + distance * direction, residual - distance * image
        earlier, remaining = remaining, dots(residual, residual, layout)
        direction = residual + _ratio(remaining, earlier) * direction
    return x


def _ratio(top: np.ndarray, bottom: np.ndarray) -> np.ndarray:
    """As a column. It is 0 for a run that has nothing left to solve."""
    return np.where(bottom > 0, top / bottom, 0).astype(np.float32)[:, None]


class NaturalUpdate(BatchUpdate):
    def __init__(self, runs: Sequence[Settings], optimiser: Optimiser) -> None:
        super().__init__(runs, optimiser)
        # lr cancels out: the rates only bring in lr_decay, which shrinks the KL in their place.
        self._kl_per_rate = np.array([run.natural.max_kl / run.lr for run in runs])
        self._damping = np.array([[run.natural.damping] for run in runs], np.float32)

    def update(
        self,
        objective: Objective,
        outputs: np.ndarray,
        gradient: np.ndarray,
        rates: np.ndarray,
        updates: np.ndarray,
    ) -> dict[str, np.ndarray]:
        layout, at, max_kl = objective.layout, objective.linearised(), self._kl_per_rate * rates
        # Solved in the optimiser's units, so that the damping means the same at any scale of action.
        units = self.optimiser.arrays.units if self.optimiser.arrays.units.size else np.float32(1)
        gradient = gradient * units
        direction = gradient * _ratio(np.ones(len(rates)), norms(gradient, layout))
        x = units * conjugate_gradients(
            lambda v: units * fisher_product(objective, at, units * v) + self._damping * v,
            direction, layout, self.runs[0].natural.cg_steps,
        )  # fmt: skip
        # To second order, the KL of a step s is ½ sᵀFs.
        curvature = dots(x, fisher_product(objective, at, x), layout)
        step = x * np.sqrt(_ratio(2 * max_kl, curvature))
        return {"kl": _backtrack(objective, at.outputs, step, max_kl)}


def _backtrack(
    objective: Objective, before: np.ndarray, step: np.ndarray, max_kl: np.ndarray
) -> np.ndarray:
    """Scale each run's step to just within the KL, halve it until it gains, or else undo it.

    Returns the KL of the step taken.
    """
    parameters, terms, layout = objective.network.parameters, objective.terms, objective.layout
    start = parameters.copy()
    old_log_probs = terms.log_probs.copy()
    runs = layout.runs.repeat(layout.lengths)

    def surrogate(outputs: np.ndarray) -> np.ndarray:
        """(1/N) Σ (w π′/π + β H), whose gradient at the start is g."""
        objective.slopes(outputs)  # for the log-probabilities and entropies
        ratios = np.exp((terms.log_probs - old_log_probs).astype(np.float64))
        each = terms.weights * ratios + terms.entropy_bonus[runs] * terms.entropy
        total = np.bincount(runs, each, len(max_kl)) / terms.num_episodes
        return total - objective.extra_loss(outputs)

    to_beat, chosen, kl = surrogate(before), start.copy(), np.zeros(len(max_kl))
    searching, failed_to_improve = step.any(1), np.zeros(len(max_kl), bool)
    for attempt in range(_TRIES):
        if not searching.any():
            break
        parameters[searching] = (start + step)[searching]
        after = objective.outputs()
        tried = mean_kl(layout, terms.options, terms.allowed, before, after)
        is_within, gains = tried <= max_kl, surrogate(after) > to_beat
        accepted = searching & is_within & gains
        chosen[accepted], kl[accepted] = parameters[accepted], tried[accepted]
        failed_to_improve |= is_within & ~gains
        searching &= (kl == 0) | (
            (kl < 0.8 * max_kl) & ~failed_to_improve & (attempt < _AIMED_TRIES)
        )
        # The KL grows about as the square of the step, which says how to correct a miss.
        aimed = np.nan_to_num(np.sqrt(0.95 * max_kl / tried)).clip(0.5, 1.5)
        step = step * np.where(failed_to_improve, 0.5, aimed).astype(np.float32)[:, None]
    parameters[:] = chosen
    return kl
