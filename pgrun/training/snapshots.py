"""The policies kept beside the last: the first, the best, and one at each tenth of the budget."""

from typing import Any

import numpy as np

from pgrun.config.schema import RECENT_EPISODES
from pgrun.policy.policy import Policy
from pgrun.store.checkpoint import Checkpoint, Kept, rows_of
from pgrun.training.counters import Counters

_PERIODS = 10


def _mark_after(budget_used: np.ndarray) -> np.ndarray:
    return (np.floor(budget_used * _PERIODS + 1e-9) + 1) / _PERIODS


class Snapshots:
    def __init__(self, policy: Policy, tally: Counters, saved: list[Checkpoint | None]) -> None:
        self._policy, self._tally = policy, tally
        self._kept = [dict(checkpoint.kept) if checkpoint else {} for checkpoint in saved]
        self._next_mark = _mark_after(tally.budget_used)
        self._keep(np.flatnonzero([checkpoint is None for checkpoint in saved]))

        # The best changes at nearly every update, so it stays in the policy's own layout until asked
        # for. A run whose `_best_episodes` is negative has found none since it was loaded.
        self._best = [tensor.clone() for tensor in policy.changing_tensors()]
        self._copies: list[Any] = [
            (best.numpy(), now.numpy()) if now.is_cpu else (best, now)  # NumPy indexes faster
            for best, now in zip(self._best, policy.changing_tensors(), strict=True)
        ]
        self._best_episodes = np.full(len(saved), -1)
        self._best_recent = np.zeros(len(saved))
        self._to_beat = np.array([c.score_to_beat if c else -np.inf for c in saved])

    def _keep(self, rows: np.ndarray) -> None:
        for row, tensors in zip(rows, rows_of(self._policy.state(), rows), strict=True):
            episodes, recent = int(self._tally.episodes[row]), float(self._tally.recent_return[row])
            self._kept[row][str(episodes)] = Kept(episodes, recent if episodes else None, tensors)

    def keep_periodic(self, active: np.ndarray) -> None:
        if (due := self._tally.budget_used >= self._next_mark).any():
            self._keep(np.flatnonzero(due & active))
            self._next_mark = _mark_after(self._tally.budget_used)

    def consider_best(self, active: np.ndarray, batch_sizes: np.ndarray) -> None:
        """Call before the update: the best is the policy that played when the recent return peaked."""
        tally = self._tally
        (rows,) = (active & (tally.recent_return >= self._to_beat)).nonzero()
        if not len(rows):
            return
        for best, now in self._copies:
            best[rows] = now[rows]
        episodes, recent = tally.episodes[rows], tally.recent_return[rows]
        self._best_episodes[rows], self._best_recent[rows] = episodes - batch_sizes[rows], recent
        # A lucky first few episodes must not set the mark.
        self._to_beat[rows] = np.where(episodes >= RECENT_EPISODES, recent, -np.inf)

    def of(self, rows: np.ndarray) -> list[tuple[dict[str, Kept], float]]:
        """Each run's kept policies by name, and the score that a new best must reach."""
        results = []
        for row, tensors in zip(
            rows, rows_of(self._policy.state_of(self._best), rows), strict=True
        ):
            kept = dict(self._kept[row])
            if self._best_episodes[row] >= 0:
                kept["best"] = Kept(
                    int(self._best_episodes[row]), float(self._best_recent[row]), tensors
                )
            results.append((kept, float(self._to_beat[row])))
        return results
