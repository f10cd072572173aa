"""`update=clipped`: several passes over the batch, with a clipped ratio (PPO; Schulman et al., 2017)."""

import math
from collections.abc import Iterator, Sequence

import numpy as np

from pgrun.config.schema import Settings
from pgrun.kernels.each import Layout, PerRun, PerStep, each_run
from pgrun.kernels.randomness import SHUFFLING, integer, stream_key
from pgrun.policy.distribution import mean_kl
from pgrun.updates.batch import BatchUpdate
from pgrun.updates.objective import Objective
from pgrun.updates.optimisers import Optimiser

_FAR_PAST, _HALVINGS = 4, 10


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
def _assign(
    seed: PerRun[int], epoch: PerRun[int], minibatches: int, rng: np.ndarray, numbers: PerStep
) -> None:
    """Give the steps to minibatches of even size at random, by an inside-out Fisher-Yates shuffle."""
    rng[0] = stream_key(seed, SHUFFLING, epoch)
    for step in range(len(numbers)):
        other = integer(rng, step + 1)
        numbers[step] = numbers[other]
        numbers[other] = step % minibatches


class ClippedUpdate(BatchUpdate):
    def __init__(self, runs: Sequence[Settings], optimiser: Optimiser) -> None:
        super().__init__(runs, optimiser)
        self._seeds = np.array([run.seed for run in runs])
        self._epsilon = np.array([run.clipped.epsilon for run in runs])
        self._max_kl = runs[0].clipped.max_kl

    def update(
        self, objective: Objective, gradient: np.ndarray, rates: np.ndarray, updates: np.ndarray
    ) -> dict[str, np.ndarray]:
        layout, terms, before = objective.layout, objective.terms, objective.outputs()
        within_kl, clipped, seen = layout.counts > 0, np.zeros(len(rates)), np.zeros(len(rates))
        start = objective.network.parameters.copy()
        for is_chosen, parts in self._minibatches(objective, updates):
            part = objective.minibatch(is_chosen)
            own, outputs = part.layout, part.outputs()
            if self._max_kl is not None:  # the clip alone lets a policy drift without bound
                kl = mean_kl(own, terms.options, part.terms.allowed, before[is_chosen], outputs)
                within_kl &= kl <= self._max_kl
                if not within_kl.any():
                    break
            # As a share of N episodes, each minibatch's gradient estimates the whole batch's.
            part.terms = part.terms._replace(num_episodes=terms.num_episodes / parts)
            part.slopes(outputs)  # for the log-probabilities
            old, count = terms.log_probs[is_chosen], np.zeros((len(rates), 1))
            clip_weights(own, part.terms.weights, part.terms.log_probs, old, self._epsilon, count)
            steps = own.steps * within_kl
            clipped, seen = clipped + count[:, 0] * within_kl, seen + steps
            self.optimiser.ascend(part.gradient(outputs), Layout.of_runs(steps), rates)
        return {"kl": self._take_back(objective, before, start), "clipped_share": clipped / seen}

    def _take_back(self, objective: Objective, before: np.ndarray, start: np.ndarray) -> np.ndarray:
        """One minibatch can overshoot by any amount. Halve such an update, and at last undo it.

        Returns the KL of what is left.
        """
        terms, parameters = objective.terms, objective.network.parameters
        for share in (*[0.5] * _HALVINGS, 0.0, None):
            kl = mean_kl(
                objective.layout, terms.options, terms.allowed, before, objective.outputs()
            )
            if share is None or not (too_far := kl > _FAR_PAST * (self._max_kl or math.inf)).any():
                break
            parameters[too_far] = (start + np.float32(share) * (parameters - start))[too_far]
        return kl

    def _minibatches(
        self, objective: Objective, updates: np.ndarray
    ) -> Iterator[tuple[np.ndarray, int]]:
        """Each epoch's in turn: flags for its steps, and how many minibatches make up the batch."""
        epochs, parts = self.runs[0].clipped.epochs, self.runs[0].clipped.minibatches
        layout = shuffled = objective.layout
        if by_episode := objective.network.has_memory:  # a step then needs its whole past
            shuffled, parts = Layout.of_runs(layout.counts), min(parts, len(layout.lengths))
        numbers, rng = np.zeros(shuffled.lengths.sum(), np.int64), np.zeros(1, np.uint64)
        for epoch in range(epochs):
            _assign(shuffled, self._seeds, updates * epochs + epoch, parts, rng, numbers)
            of_steps = numbers.repeat(layout.lengths) if by_episode else numbers
            for minibatch in range(min(parts, layout.steps.max())):
                yield of_steps == minibatch, parts
