"""Baselines from the batch's own episodes at the same time step. An ended episode counts as 0."""

from torch import Tensor

from pgrun.estimator.baselines.base import Baseline, sum_at_each_time
from pgrun.rollout.batch import Batch


class BatchMean(Baseline):
    """b[i,t] = (1/N) Σ_j G[j,t]

    The sum includes episode i, which shrinks the expected gradient by (N−1)/N.
    """

    def predict(self, episodes: Batch, returns: Tensor) -> Tensor:
        return (_batch_sum(episodes, returns) / episodes.batch_size).float()


class LeaveOneOut(Baseline):
    """b[i,t] = (1/(N−1)) Σ_{j≠i} G[j,t]"""

    def predict(self, episodes: Batch, returns: Tensor) -> Tensor:
        return ((_batch_sum(episodes, returns) - returns) / (episodes.batch_size - 1)).float()


def _batch_sum(episodes: Batch, returns: Tensor) -> Tensor:
    width = episodes.by_episode.longest
    return sum_at_each_time(episodes, returns, width).take(episodes.run_and_time(width))
