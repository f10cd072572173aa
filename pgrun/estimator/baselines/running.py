"""A moving average of earlier batches' returns, one for each time step."""

import numpy as np

from pgrun.estimator.baselines.base import Baseline, Context, Metrics
from pgrun.kernels.each import PerEpisode, PerRun, PerStep, each_run
from pgrun.rollout.batch import Batch
from pgrun.state import State

DECAY = 0.9
SUM, COUNT = range(2)


@each_run
def running_mean(t: PerStep, table: PerRun, out: PerStep) -> None:
    """b[t] = S[t] / C[t], or 0 where no episode has yet reached t."""
    for step in range(len(t)):
        out[step] = table[SUM, t[step]] / max(table[COUNT, t[step]], 1.0)


@each_run
def add_batch(t: PerStep, returns: PerStep, lengths: PerEpisode, table: PerRun) -> None:
    """A batch that reaches t makes S[t] ← 0.9 S[t] + Σ_i G[i,t], and likewise C[t] with 1 for G."""
    for time in range(max(lengths)):
        table[SUM, time] *= DECAY
        table[COUNT, time] *= DECAY
    for step in range(len(t)):
        table[SUM, t[step]] += returns[step]
        table[COUNT, t[step]] += 1


class Running(Baseline):
    def can_replay(self, steps: int) -> bool:
        return True

    def __init__(self, context: Context) -> None:
        super().__init__(context)
        self._table = np.zeros((len(context.runs), 2, 1))

    def _table_for(self, batch: Batch) -> np.ndarray:
        """It grows with the longest episode seen, not with the time limit."""
        if (shortfall := batch.longest - self._table.shape[2]) > 0:
            self._table = np.pad(self._table, [(0, 0), (0, 0), (0, shortfall)])
        return self._table

    def predict(self, batch: Batch, returns: np.ndarray) -> np.ndarray:
        return running_mean(batch.layout, batch.t, self._table_for(batch))

    def fit(self, batch: Batch, returns: np.ndarray) -> Metrics:
        add_batch(batch.layout, batch.t, returns, batch.lengths, self._table_for(batch))
        return {}

    def state(self) -> State:
        return {"table": self._table}

    def load_state(self, state: State) -> None:
        self._table = state["table"].copy()
