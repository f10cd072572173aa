"""How far each run of a population has come."""

import math
from collections.abc import Sequence

import numpy as np

from pgrun.config.schema import BUDGETS, RECENT_EPISODES, Settings
from pgrun.kernels.each import Layout, PerEpisode, PerRun, each_run
from pgrun.rollout.batch import Batch
from pgrun.state import State

COUNTERS = np.dtype([
    *((kind, "i8") for kind in BUDGETS),
    *((f"max_{kind}", "f8") for kind in BUDGETS),
    ("stop_at", "f8"),
    ("recent", "f8", RECENT_EPISODES),  # the latest returns, with episode n at (n − 1) mod 100
    ("recent_return", "f8"),  # their mean
    ("budget_used", "f8"),  # from 0 to 1
    ("done", "?"),
], align=True)  # fmt: skip


@each_run
def _count(lengths: PerEpisode, returns: PerEpisode, own: PerRun) -> None:
    for index in range(len(lengths)):
        if lengths[index]:
            own.recent[own.episodes % RECENT_EPISODES] = returns[index]
            own.episodes += 1
            own.steps += lengths[index]
            own.updates += index == 0
    total = 0.0
    for index in range(RECENT_EPISODES):
        total += own.recent[index]
    own.recent_return = total / min(max(own.episodes, 1), RECENT_EPISODES)
    own.budget_used = max(
        own.episodes / own.max_episodes, own.steps / own.max_steps, own.updates / own.max_updates
    )
    at_goal = own.episodes >= RECENT_EPISODES and own.recent_return >= own.stop_at
    own.done = own.budget_used >= 1 or at_goal


class Counters:
    """`table` has a record of COUNTERS for each run. The other arrays are views of its fields."""

    def __init__(self, runs: Sequence[Settings]) -> None:
        self.table = table = np.zeros(len(runs), COUNTERS)
        for kind in BUDGETS:
            table[f"max_{kind}"] = [getattr(run, kind) or math.inf for run in runs]
        table["stop_at"] = [math.inf if run.stop_at is None else run.stop_at for run in runs]
        self.episodes, self.steps, self.updates = (table[kind] for kind in BUDGETS)
        self.recent_return, self.budget_used = table["recent_return"], table["budget_used"]
        self.done = table["done"]

    def add(self, batch: Batch) -> None:
        _count(batch.layout, batch.lengths, batch.episode_returns, self.table)

    def state(self) -> State:
        counts = np.stack([self.episodes, self.steps, self.updates], axis=1)
        return {"counts": counts, "recent": self.table["recent"]}

    def load_state(self, state: State) -> None:
        self.episodes[:], self.steps[:], self.updates[:] = state["counts"].T
        self.table["recent"] = state["recent"]
        nothing = Layout.no_steps(len(self.table))
        _count(nothing, nothing.lengths, np.zeros(len(self.table)), self.table)
