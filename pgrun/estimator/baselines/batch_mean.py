"""Baselines from the batch's own episodes at the same time step. An ended episode counts as 0."""

import numpy as np

from pgrun.estimator.baselines.base import Baseline
from pgrun.kernels.each import PerRun, PerStep, each_run
from pgrun.rollout.batch import Batch


@each_run
def _add_at_each_time(values: PerStep, t: PerStep, sums: PerRun) -> None:
    for step in range(len(t)):
        sums[t[step]] += values[step]


def sum_at_each_time(batch: Batch, values: np.ndarray) -> np.ndarray:
    """[runs, longest episode]: Σ_i values[i,t], over the episodes that last until t."""
    sums = np.zeros((len(batch.counts), batch.lengths.max()))
    return _add_at_each_time(batch.layout, values, batch.t, sums)


@each_run
def batch_mean(t: PerStep, sums: PerRun, n: PerRun[int], out: PerStep) -> None:
    """b[i,t] = (1/N) Σ_j G[j,t]

    The sum includes episode i, which shrinks the expected gradient by (N−1)/N.
    """
    for step in range(len(t)):
        out[step] = sums[t[step]] / n


@each_run
def leave_one_out(t: PerStep, returns: PerStep, sums: PerRun, n: PerRun[int], out: PerStep) -> None:
    """b[i,t] = (1/(N−1)) Σ_{j≠i} G[j,t]"""
    for step in range(len(t)):
        out[step] = (sums[t[step]] - returns[step]) / (n - 1)


class BatchMean(Baseline):
    def predict(self, batch: Batch, returns: np.ndarray) -> np.ndarray:
        return batch_mean(batch.layout, batch.t, sum_at_each_time(batch, returns), batch.counts)


class LeaveOneOut(Baseline):
    def predict(self, batch: Batch, returns: np.ndarray) -> np.ndarray:
        sums = sum_at_each_time(batch, returns)
        return leave_one_out(batch.layout, batch.t, returns, sums, batch.counts)
