"""Baselines from the batch's own episodes at the same time step. An ended episode counts as 0.

With `group_size`, each group takes the place of the batch.
"""

import numpy as np

from pgrun.estimator.baselines.base import Baseline
from pgrun.kernels.each import Layout, PerRun, PerStep, each_run
from pgrun.rollout.batch import Batch


@each_run
def _add_at_each_time(values: PerStep, t: PerStep, sums: PerRun) -> None:
    for time in range(len(sums)):
        sums[time] = 0
    for step in range(len(t)):
        sums[t[step]] += values[step]


def _groups_and_sums(
    batch: Batch, returns: np.ndarray, size: int | None
) -> tuple[Layout, np.ndarray]:
    """A layout with a group as each "run", and [groups, longest episode] of Σ_i G[i,t]."""
    groups = Layout(
        batch.lengths, np.full(len(batch.lengths) // size, size) if size else batch.counts
    )
    sums = np.empty((len(groups.counts), batch.longest))
    return groups, _add_at_each_time(groups, returns, batch.t, sums)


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
    def can_replay(self, steps: int) -> bool:
        return True

    def predict(self, batch: Batch, returns: np.ndarray) -> np.ndarray:
        groups, sums = _groups_and_sums(batch, returns, self.context.runs[0].group_size)
        return batch_mean(groups, batch.t, sums, groups.counts)


class LeaveOneOut(Baseline):
    def can_replay(self, steps: int) -> bool:
        return True

    def predict(self, batch: Batch, returns: np.ndarray) -> np.ndarray:
        groups, sums = _groups_and_sums(batch, returns, self.context.runs[0].group_size)
        return leave_one_out(groups, batch.t, returns, sums, groups.counts)
