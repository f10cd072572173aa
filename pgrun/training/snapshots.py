"""The policies kept beside the last: the first, the best, and one at each tenth of the budget."""

from typing import NamedTuple

import numpy as np

from pgrun.config.schema import RECENT_EPISODES
from pgrun.kernels.each import PerEpisode, PerRun, each_run
from pgrun.policy.policy import Policy
from pgrun.rollout.batch import Batch
from pgrun.store.checkpoint import Checkpoint, KeptPolicy, rows_of
from pgrun.training.counters import Counters

_PERIODS = 10
# `episodes` is negative while a run has found no new best since it was loaded.
_BEST = np.dtype([("episodes", "i8"), ("recent_return", "f8"), ("score_to_beat", "f8")])


class _Arrays(NamedTuple):
    parameters: PerRun
    moments: PerRun


@each_run
def _keep_if_best(
    returns: PerEpisode, counters: PerRun, best: PerRun, now: _Arrays, kept: _Arrays
) -> None:
    if counters.recent_return < best.score_to_beat:
        return
    if counters.episodes >= RECENT_EPISODES:  # a lucky first few must not set the mark
        best.score_to_beat = counters.recent_return
    total = 0.0
    for episode_return in returns:
        total += episode_return
    # The mean of 100 goes on rising for a while after a collapse, as still worse episodes leave it.
    if total / len(returns) < counters.recent_return - 1e-9 * abs(total):
        return
    best.episodes, best.recent_return = counters.episodes - len(returns), counters.recent_return
    for index in range(len(now.parameters)):
        kept.parameters[index] = now.parameters[index]
    for index in range(len(now.moments)):
        kept.moments[index] = now.moments[index]


def _mark_after(budget_used: np.ndarray) -> np.ndarray:
    return (np.floor(budget_used * _PERIODS + 1e-9) + 1) / _PERIODS


class Snapshots:
    def __init__(self, policy: Policy, counters: Counters, saved: list[Checkpoint | None]) -> None:
        self._policy, self._counters = policy, counters
        self._kept = [dict(checkpoint.kept) if checkpoint else {} for checkpoint in saved]
        self._next_mark = _mark_after(counters.budget_used)
        self._keep(np.flatnonzero([checkpoint is None for checkpoint in saved]))

        # The best changes at nearly every update, so it stays in the policy's own layout.
        self._best = np.array([(-1, 0, c.score_to_beat if c else -np.inf) for c in saved], _BEST)
        self._now = _Arrays(
            policy.network.parameters, policy.normaliser.moments.reshape(len(saved), -1)
        )
        self._then = _Arrays(*map(np.zeros_like, self._now))

    def _keep(self, rows: np.ndarray) -> None:
        counters = self._counters
        for row, tensors in zip(rows, rows_of(self._policy.state(), rows), strict=True):
            episodes, recent = int(counters.episodes[row]), float(counters.recent_return[row])
            self._kept[row][str(episodes)] = KeptPolicy(
                episodes, recent if episodes else None, tensors
            )

    def keep_periodic(self, active: np.ndarray) -> None:
        if np.count_nonzero(due := self._counters.budget_used >= self._next_mark):
            self._keep(np.flatnonzero(due & active))
            self._next_mark = _mark_after(self._counters.budget_used)

    def consider_best(self, batch: Batch) -> None:
        """Call before the update: the best is the last policy that played up to a new high."""
        counters, returns = self._counters.table, batch.episode_returns
        _keep_if_best(batch.layout, returns, counters, self._best, self._now, self._then)

    def of(self, rows: np.ndarray) -> list[tuple[dict[str, KeptPolicy], float]]:
        """Each run's kept policies by name, and the score that a new best must reach."""
        state = self._policy.state()
        state["network/parameters"] = self._then.parameters.take(self._policy.network.columns, 1)
        if self._now.moments.size:
            state["normaliser/moments"] = self._then.moments.reshape(len(self._best), 3, -1)
        results = []
        for row, tensors in zip(rows, rows_of(state, rows), strict=True):
            episodes, recent_return, score_to_beat = self._best[row].tolist()
            best = {"best": KeptPolicy(episodes, recent_return, tensors)} if episodes >= 0 else {}
            results.append((self._kept[row] | best, score_to_beat))
        return results
