"""How far each run of a population has come."""

import functools
from collections.abc import Sequence

import numpy as np
import torch

from pgrun.config.schema import BUDGETS, RECENT_EPISODES, Settings
from pgrun.kernels.link import cpu_kernel
from pgrun.rollout.batch import Batch
from pgrun.state import State


class Counters:
    """Every public array is [runs], and changes in place."""

    def __init__(self, runs: Sequence[Settings]) -> None:
        self.counts = np.zeros((len(BUDGETS), len(runs)), np.int64)
        self.episodes, self.steps, self.updates = self.counts
        self._recent = np.zeros((len(runs), RECENT_EPISODES))
        self.recent_return, self.budget_used = np.zeros((2, len(runs)))
        self.done = np.zeros(len(runs), bool)
        budgets = [[getattr(run, kind) or np.inf for run in runs] for kind in BUDGETS]
        goals = [np.inf if run.stop_at is None else run.stop_at for run in runs]
        self._count = functools.partial(
            _count, np.array(budgets, float), np.array(goals), self.counts, self._recent,
            self.recent_return, self.budget_used, self.done,
        )  # fmt: skip

    def add(self, batch: Batch) -> None:
        self._count(batch.run, batch.lengths, batch.episode_returns)

    def state(self) -> State:
        return {"counts": torch.from_numpy(self.counts.T), "recent": torch.from_numpy(self._recent)}

    def load_state(self, state: State) -> None:
        self.counts[:], self._recent[:] = state["counts"].numpy().T, state["recent"].numpy()
        self._count(np.empty(0, np.int64), np.empty(0, np.int64), np.empty(0))


@cpu_kernel
def _count(
    budgets: np.ndarray,
    goals: np.ndarray,
    counts: np.ndarray,
    recent: np.ndarray,
    recent_return: np.ndarray,
    budget_used: np.ndarray,
    done: np.ndarray,
    owners: np.ndarray,
    lengths: np.ndarray,
    returns: np.ndarray,
) -> None:
    episodes, steps, updates = counts[0], counts[1], counts[2]
    for index, run in enumerate(owners):
        recent[run, episodes[run] % RECENT_EPISODES] = returns[index]
        episodes[run] += 1
        steps[run] += lengths[index]
        updates[run] += index == 0 or run != owners[index - 1]
    for run in range(len(done)):
        total, used = 0.0, 0.0
        for value in recent[run]:
            total += value
        for kind in range(len(counts)):
            used = max(used, counts[kind, run] / budgets[kind, run])
        recent_return[run], budget_used[run] = (
            total / min(max(episodes[run], 1), RECENT_EPISODES),
            used,
        )
        done[run] = used >= 1 or (
            episodes[run] >= RECENT_EPISODES and recent_return[run] >= goals[run]
        )
