"""The policies kept beside the last: the first, the best, and one at each tenth of the budget."""

import math
from typing import NamedTuple

import numpy as np

from pgrun.kernels.each import PerEpisode, PerRun, each_run
from pgrun.rollout.batch import Batch
from pgrun.score import RECENT_EPISODES, sum_between
from pgrun.state import State, under
from pgrun.store.checkpoint import Checkpoint, KeptPolicy, rows_of
from pgrun.training.learner import Learner

_PERIODS = 10
# The score is the peak's. `episodes` is negative while a run has found no new best since it was loaded.
_BEST = np.dtype([("episodes", "i8"), ("score", "f8"), ("scored_episodes", "i8")])


class _Arrays(NamedTuple):
    parameters: PerRun
    moments: PerRun


@each_run
def _keep_if_best(
    returns: PerEpisode, counters: PerRun, ledger: PerRun, best: PerRun, now: _Arrays, kept: _Arrays
) -> None:
    """The best is the latest policy to match the peak score, give or take that peak's luck.

    The peak is the highest score less two standard errors, so that a lucky few episodes cannot hold it.
    """
    last, count = counters.last, max(counters.last - counters.first, len(returns))
    own = sum_between(ledger, last - len(returns), last) / len(returns)
    score = counters.score if count > len(returns) else own
    # A score lags: it may go on rising after a collapse, as still worse episodes leave its window.
    if own + 1e-9 * abs(own) < max(score, best.score):
        return
    squares, sampled = 0.0, min(count, RECENT_EPISODES)
    for row in range(last - sampled, last):
        squares += (sum_between(ledger, row, row + 1) - score) ** 2
    noise = 2 * math.sqrt(squares / sampled)
    mark = best.score - noise / math.sqrt(best.scored_episodes)
    if score - noise / math.sqrt(count) > mark + 1e-9 * abs(score):
        best.score, best.scored_episodes = score, count
    elif count < best.scored_episodes or score + 1e-9 * abs(score) < mark:
        return
    best.episodes = counters.episodes - len(returns)
    for index in range(len(now.parameters)):
        kept.parameters[index] = now.parameters[index]
    for index in range(len(now.moments)):
        kept.moments[index] = now.moments[index]


def _mark_after(budget_used: np.ndarray) -> np.ndarray:
    return (np.floor(budget_used * _PERIODS + 1e-9) + 1) / _PERIODS


class Snapshots:
    """Each has the state in which the environment and its wrappers were when that policy played."""

    def __init__(self, learner: Learner, saved: list[Checkpoint | None]) -> None:
        self._policy, self._rollout = learner.policy, learner.rollout
        self._counters = learner.counters
        self._kept = [dict(checkpoint.kept) if checkpoint else {} for checkpoint in saved]
        self.next_marks = _mark_after(self._counters.budget_used)
        self._keep(np.flatnonzero([checkpoint is None for checkpoint in saved]))

        # The best changes at nearly every update, so it stays in the policy's own layout.
        bests = [kept.get("best", KeptPolicy(0, -np.inf, 1, {})) for kept in self._kept]
        self._best = np.array([(-1, best.score, best.scored_episodes) for best in bests], _BEST)
        moments = self._policy.normaliser.moments
        self._now = _Arrays(self._policy.network.parameters, moments.reshape(len(saved), -1))
        self._then = _Arrays(*map(np.zeros_like, self._now))
        self._environment_then: State = {}

    def _keep(self, rows: np.ndarray) -> None:
        state = self._policy.state() | under("environment", self._rollout.state())
        for row, tensors in zip(rows, rows_of(state, rows), strict=True):
            own = self._counters.table[row]
            episodes, count = int(own["episodes"]), int(own["last"] - own["first"])
            score = float(own["score"]) if episodes else None
            self._kept[row][str(episodes)] = KeptPolicy(episodes, score, count, tensors)

    def credit_first(self, row: int, origin: Checkpoint) -> None:
        """With the score that it earned on this task before. One batch here would say far less."""
        for earlier in origin.kept.values():
            if earlier.episodes == origin.episodes and earlier.score is not None:
                self._best[row] = -1, earlier.score, earlier.scored_episodes
                self._kept[row]["best"] = earlier._replace(
                    episodes=0, tensors=self._kept[row]["0"].tensors
                )

    def keep_periodic(self, active: np.ndarray) -> None:
        if np.count_nonzero(due := self._counters.budget_used >= self.next_marks):
            self._keep(np.flatnonzero(due & active))
            self.next_marks = _mark_after(self._counters.budget_used)

    def consider_best(self, batch: Batch) -> None:
        """Call once the batch is counted, but before the rollout accepts it and the policy learns."""
        counters, best = self._counters, self._best
        known = batch.episode_returns, counters.table, counters.ledgers
        _keep_if_best(batch.layout, *known, best, self._now, self._then)
        state = self._rollout.state()  # a run whose environment has any trains alone
        if state and best["episodes"][0] == counters.episodes[0] - batch.counts[0]:
            self._environment_then = state

    def of(self, rows: np.ndarray) -> list[dict[str, KeptPolicy]]:
        """Each run's kept policies by name."""
        state = self._policy.state() | under("environment", self._environment_then)
        state["network/parameters"] = self._then.parameters.take(self._policy.network.columns, 1)
        if self._now.moments.size:
            shape = self._policy.normaliser.moments.shape
            state["normaliser/moments"] = self._then.moments.reshape(shape)
        for row, tensors in zip(rows, rows_of(state, rows), strict=True):
            episodes, score, count = self._best[row].tolist()
            if episodes >= 0:
                self._kept[row]["best"] = KeptPolicy(episodes, score, count, tensors)
        return [dict(self._kept[row]) for row in rows]
