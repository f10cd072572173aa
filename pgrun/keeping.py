"""The policies kept beside the last: the first, the best, and one at each tenth of the budget."""

import numpy as np
import torch

from pgrun.policy.policy import Policy
from pgrun.store.checkpoint import Checkpoint, Kept, rows_of
from pgrun.tally import Tally

_PERIODS = 10


class KeptPolicies:
    def __init__(self, policy: Policy, tally: Tally, saved: list[Checkpoint | None]) -> None:
        self._policy, self._tally = policy, tally
        self._kept = [dict(checkpoint.kept) if checkpoint else {} for checkpoint in saved]
        self._period = np.floor(tally.budget_used * _PERIODS)
        self._keep(np.flatnonzero([checkpoint is None for checkpoint in saved]))

        # The best changes at nearly every update, so it stays in the policy's own layout until asked
        # for. A run whose `_best_episodes` is negative has found none since it was loaded.
        self._best = [tensor.clone() for tensor in policy.changing_tensors()]
        self._best_episodes = np.full(len(saved), -1)
        self._best_recent = np.zeros(len(saved))
        self._to_beat = np.array([c.score_to_beat if c else -np.inf for c in saved])

    def _keep(self, rows: np.ndarray) -> None:
        for row, tensors in zip(rows, rows_of(self._policy.state(), rows), strict=True):
            episodes, recent = int(self._tally.episodes[row]), float(self._tally.recent_return[row])
            self._kept[row][str(episodes)] = Kept(episodes, recent if episodes else None, tensors)

    def keep_periodic(self, active: np.ndarray) -> None:
        period = np.floor(self._tally.budget_used * _PERIODS)
        if (due := active & (period > self._period)).any():
            self._keep(np.flatnonzero(due))
            self._period = period

    def consider_best(self, active: np.ndarray, batch_sizes: np.ndarray) -> None:
        """Call before the update: the best is the policy that played when the recent return peaked."""
        tally = self._tally
        better = active & (tally.recent_return >= self._to_beat)
        if not better.any():
            return
        current = self._policy.changing_tensors()
        rows = torch.as_tensor(better, device=current[0].device)[:, None]
        for best, now in zip(self._best, current, strict=True):
            torch.where(rows, now, best, out=best)
        np.copyto(self._best_episodes, tally.episodes - batch_sizes, where=better)
        np.copyto(self._best_recent, tally.recent_return, where=better)
        # A lucky first few episodes must not set the mark.
        np.copyto(self._to_beat, tally.recent_return, where=better & tally.has_full_window)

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
