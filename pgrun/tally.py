"""How far each run of a population has come."""

from collections.abc import Sequence

import numpy as np
import torch

from pgrun.config import BUDGETS, RECENT_EPISODES, Settings
from pgrun.episodes import Episodes
from pgrun.state import State


class Tally:
    """Every array is [runs]."""

    def __init__(self, runs: Sequence[Settings]) -> None:
        self._budgets = np.array(
            [[getattr(run, kind) or np.inf for run in runs] for kind in BUDGETS]
        )
        self._stop_at = np.array([np.inf if run.stop_at is None else run.stop_at for run in runs])
        self.counts = np.zeros((len(BUDGETS), len(runs)), np.int64)
        self.episodes, self.steps, self.updates = self.counts
        self._recent = np.zeros((len(runs), RECENT_EPISODES))
        self._refresh()

    def add(self, batch: Episodes) -> None:
        runs = batch.episodes_by_run
        numbers = np.arange(len(batch.run)) + (self.episodes - runs.bounds[:-1])[batch.run]
        self.episodes += runs.lengths
        self.steps += batch.by_run.lengths
        self.updates += runs.lengths > 0
        kept = (
            numbers >= self.episodes[batch.run] - RECENT_EPISODES
            if runs.longest > RECENT_EPISODES
            else ...
        )
        self._recent[batch.run[kept], numbers[kept] % RECENT_EPISODES] = batch.episode_returns[kept]
        self._refresh()

    def _refresh(self) -> None:
        self.recent_return = self._recent.sum(1) / np.minimum(
            np.maximum(self.episodes, 1), RECENT_EPISODES
        )
        self.has_full_window = self.episodes >= RECENT_EPISODES
        self.budget_used = (self.counts / self._budgets).max(0)
        self.done = (self.budget_used >= 1) | (
            self.has_full_window & (self.recent_return >= self._stop_at)
        )

    def state(self) -> State:
        return {"counts": torch.from_numpy(self.counts.T), "recent": torch.from_numpy(self._recent)}

    def load_state(self, state: State) -> None:
        self.counts[:], self._recent[:] = state["counts"].numpy().T, state["recent"].numpy()
        self._refresh()
