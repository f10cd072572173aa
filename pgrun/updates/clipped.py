"""`update=clipped`: several passes over the batch, with a clipped ratio (PPO; Schulman et al., 2017)."""

import dataclasses
import math
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from pgrun.config.schema import Settings
from pgrun.kernels.each import Layout, PerRun, PerStep, add_rows
from pgrun.kernels.link import inlined
from pgrun.kernels.simd import LANES
from pgrun.policy.distribution import mean_kl, score
from pgrun.updates.batch import BatchUpdate
from pgrun.updates.minibatches import climb, new_plan
from pgrun.updates.objective import Objective
from pgrun.updates.optimisers import Optimiser

_FAR_PAST, _HALVINGS = 4, 10
_STEPS_FOR_KL = 256  # at least


class ClippedTerms(NamedTuple):
    options: np.ndarray
    actions: PerStep
    allowed: PerStep
    advantages: PerStep  # w
    entropy_bonus: PerRun
    num_episodes: (
        PerRun  # a minibatch's share of N, so that its gradient estimates the whole batch's
    )
    old_log_probs: PerStep
    epsilon: PerRun
    # Filled in along with the slopes.
    weights: PerStep
    plan: PerRun
    counts: PerRun  # of the clipped steps, and of all


@inlined
def clipped_slopes(
    terms: ClippedTerms, step: int, steps: int, outputs: np.ndarray, slopes: np.ndarray
) -> None:
    """The gradient of min(w ρ, w clip(ρ, 1 − ε, 1 + ε)) is w ρ ∇log π, or 0 where the clip binds.

    ρ = π(a) / π_old(a). The mean of ρ − 1 − log ρ over the old policy's actions is the KL.
    """
    allowed, action = terms.allowed[step], terms.actions[step]
    scores = score(terms.options, outputs, allowed, action, 1.0, 0.0, slopes)
    terms.weights[step] = _clipped_weight(terms, step, scores[0] - terms.old_log_probs[step])
    weight = terms.weights[step] / terms.num_episodes
    bonus = terms.entropy_bonus / terms.num_episodes
    for index in range(len(slopes)):
        slopes[index] *= weight
    if bonus:
        score(terms.options, outputs, allowed, action, weight, bonus, slopes)


@inlined
def _clipped_weight(terms: ClippedTerms, step: int, log_ratio: float) -> float:
    w, ratio = float(terms.advantages[step]), math.exp(log_ratio)
    is_clipped = ratio > 1 + terms.epsilon if w > 0 else (ratio < 1 - terms.epsilon) & (w < 0)
    terms.plan.kl += ratio - 1 - log_ratio
    terms.counts[0] += is_clipped
    terms.counts[1] += 1
    return 0.0 if is_clipped or w == 0 else w * ratio


class ClippedUpdate(BatchUpdate):
    def __init__(self, runs: Sequence[Settings], optimiser: Optimiser) -> None:
        super().__init__(runs, optimiser)
        self._clipped, self._max_kl = runs[0].clipped, runs[0].clipped.max_kl or math.inf
        self._epsilon = np.array([run.clipped.epsilon for run in runs])
        # The clip alone lets a policy drift without bound.
        self._plan = new_plan(len(runs), seed=[run.seed for run in runs], max_kl=self._max_kl)

    def gradient(self, objective: Objective, outputs: np.ndarray) -> np.ndarray:
        """Its steps take their own. In its place, the sum of the slopes shows whether it would be finite."""
        objective.extra_loss(outputs)
        slopes = objective.slopes(outputs)  # and the log-probabilities
        sums = add_rows(
            objective.layout, slopes, np.zeros((len(self.runs), len(slopes[0])), np.float32)
        )
        return sums.sum(1, keepdims=True).repeat(LANES, 1)

    def update(
        self,
        objective: Objective,
        outputs: np.ndarray,
        gradient: np.ndarray,
        rates: np.ndarray,
        updates: np.ndarray,
    ) -> dict[str, np.ndarray]:
        plan, epochs, parts = self._plan, self._clipped.epochs, self._clipped.minibatches
        if objective.network.has_memory:
            parts = min(parts, len(objective.layout.lengths))
        plan["parts"], plan["turns"], plan["epoch"] = parts, epochs * parts, epochs * updates
        old, start = objective.terms, objective.network.parameters.copy()
        terms = ClippedTerms(
            old.options, old.actions, old.allowed, old.weights, old.entropy_bonus, old.num_episodes / parts,
            old.log_probs, self._epsilon, np.empty_like(old.weights), plan, np.zeros((len(rates), 2)),
        )  # fmt: skip
        clipped = dataclasses.replace(objective, slopes_at=clipped_slopes, terms=terms)
        climb(clipped, self.optimiser, plan, rates)
        return {
            "gradient_norm": plan["first_norm"].copy(),
            "kl": self._take_back(objective, outputs, start),
            "clipped_share": terms.counts[:, 0] / terms.counts[:, 1],
        }

    def _take_back(self, objective: Objective, before: np.ndarray, start: np.ndarray) -> np.ndarray:
        """One minibatch can overshoot by any amount. Halve such an update, and at last undo it.

        Returns the KL of what is left, on evenly spaced steps.
        """
        if not objective.network.has_memory:
            stops = (steps := objective.layout.steps).cumsum()
            strides = (steps // _STEPS_FOR_KL).clip(1)
            rows = np.concatenate([*map(np.arange, stops - steps, stops, strides)])
            objective, before = (
                objective.select(rows, Layout.of_runs(-(-steps // strides))),
                before[rows],
            )
        terms, parameters = objective.terms, objective.network.parameters
        for share in (*[0.5] * _HALVINGS, 0.0, None):
            kl = mean_kl(
                objective.layout, terms.options, terms.allowed, before, objective.outputs()
            )
            if share is None or not (too_far := kl > _FAR_PAST * self._max_kl).any():
                break
            parameters[too_far] = (start + np.float32(share) * (parameters - start))[too_far]
        return kl
