"""`update=clipped`: several passes over the batch, with a clipped ratio (PPO; Schulman et al., 2017)."""

import math
from collections.abc import Sequence
from itertools import product

import numpy as np

from pgrun.config.schema import Settings
from pgrun.kernels.each import Layout, PerRun, PerStep, each_run
from pgrun.kernels.randomness import SHUFFLING, integer, stream_key
from pgrun.policy.divergence import mean_kl
from pgrun.updates.batch import BatchUpdate
from pgrun.updates.objective import Objective
from pgrun.updates.optimisers import Optimiser


@each_run
def clip_weights(
    weights: PerStep,
    log_probs: PerStep,
    old_log_probs: PerStep,
    epsilon: PerRun[float],
    count: PerRun,
) -> None:
    """The gradient of min(w ρ, w clip(ρ, 1 − ε, 1 + ε)) is w ρ ∇log π, or 0 where the clip binds.

    So w becomes w ρ or 0, in place, where ρ = π(a) / π_old(a). `count` gains the clipped steps.
    """
    for step in range(len(weights)):
        weight, ratio = weights[step], math.exp(log_probs[step] - old_log_probs[step])
        is_clipped = (weight > 0 and ratio > 1 + epsilon) or (weight < 0 and ratio < 1 - epsilon)
        weights[step] = 0 if is_clipped or weight == 0 else weight * ratio
        count[0] += is_clipped


@each_run
def _deal(
    seed: PerRun[int], epoch: PerRun[int], minibatches: int, rng: np.ndarray, dealt: PerStep
) -> None:
    """Give the steps to minibatches of even size at random, by an inside-out Fisher-Yates shuffle."""
    rng[0] = stream_key(seed, SHUFFLING, epoch)
    for step in range(len(dealt)):
        other = integer(rng, step + 1)
        dealt[step] = dealt[other]
        dealt[other] = step % minibatches


class ClippedUpdate(BatchUpdate):
    metrics = ("kl", "clipped_share")

    def __init__(self, runs: Sequence[Settings], optimiser: Optimiser) -> None:
        super().__init__(runs, optimiser)
        self._seeds = np.array([run.seed for run in runs])
        self._epsilon = np.array([run.clipped.epsilon for run in runs])
        self._max_kl = runs[0].clipped.max_kl

    def update(
        self, objective: Objective, gradient: np.ndarray, rates: np.ndarray, updates: np.ndarray
    ) -> dict[str, np.ndarray]:
        epochs, minibatches = self.runs[0].clipped.epochs, self.runs[0].clipped.minibatches
        layout, terms, before = objective.layout, objective.terms, objective.outputs()
        clipped = np.zeros(len(rates))
        items, copies = layout, np.ones(1, np.int64)
        if objective.network.has_memory:  # a step needs its whole past, so deal whole episodes
            items, copies = Layout.of_runs(layout.counts), layout.lengths
            minibatches = min(minibatches, len(layout.lengths))
        places, rng = np.zeros(items.lengths.sum(), np.int64), np.zeros(1, np.uint64)
        going, seen = layout.counts > 0, np.zeros(len(rates))
        for epoch, minibatch in product(range(epochs), range(min(minibatches, layout.steps.max()))):
            if not minibatch:
                number = updates * epochs + epoch
                dealt = _deal(items, self._seeds, number, minibatches, rng, places).repeat(copies)
            part = objective.minibatch(is_chosen := dealt == minibatch)
            own, outputs = part.layout, part.outputs()
            if self._max_kl is not None:  # the clip alone lets a policy drift without bound
                going &= (
                    mean_kl(own, terms.options, part.terms.allowed, before[is_chosen], outputs)
                    <= self._max_kl
                )
                if not going.any():
                    break
            # As a share of N episodes, each minibatch's gradient estimates the whole batch's.
            part.terms = part.terms._replace(num_episodes=terms.num_episodes / minibatches)
            part.slopes(outputs)  # for the log-probabilities
            old, count = terms.log_probs[is_chosen], np.zeros((len(rates), 1))
            clip_weights(own, part.terms.weights, part.terms.log_probs, old, self._epsilon, count)
            steps = own.steps * going
            clipped, seen = clipped + count[:, 0] * going, seen + steps
            self.optimiser.ascend(part.gradient(outputs), Layout.of_runs(steps), rates)
        return {
            "kl": mean_kl(layout, terms.options, terms.allowed, before, objective.outputs()),
            "clipped_share": clipped / seen,
        }
