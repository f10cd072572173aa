"""The baseline's interface, which on its own is `baseline=none`."""

import dataclasses
from collections.abc import Sequence

import numpy as np
import torch
from torch import Tensor

from pgrun.config.schema import Settings
from pgrun.estimator.returns import reward_to_go
from pgrun.kernels.threads import Threads
from pgrun.rollout.batch import Batch
from pgrun.state import Composite

Metrics = dict[str, np.ndarray]  # each [runs]


@dataclasses.dataclass(frozen=True)
class Context:
    runs: Sequence[Settings]
    observation_size: int
    episode_limit: int
    device: torch.device
    threads: Threads


class Baseline(Composite):
    """b = 0. One instance serves every run of a population; tensors are [steps]."""

    def __init__(self, context: Context) -> None:
        self.context, self.parts = context, {}

    def estimate(self, episodes: Batch, gamma: np.ndarray) -> tuple[Tensor, Tensor]:
        """G and b."""
        returns = reward_to_go(episodes, gamma)
        return returns, self.predict(episodes, returns)

    def predict(self, episodes: Batch, returns: Tensor) -> Tensor:
        """b. To add no bias, b[i,t] must not depend on episode i's actions from t on."""
        return torch.zeros_like(returns)

    def fit(self, episodes: Batch, returns: Tensor) -> Metrics:
        """Learn from a batch, once its gradient has been taken."""
        return {}


def sum_at_each_time(episodes: Batch, values: Tensor, width: int) -> Tensor:
    """[runs, width]: Σ_i values[i,t], over the episodes that last until t."""
    sums = values.new_zeros(episodes.num_runs * width, dtype=torch.float64)
    return sums.index_add_(0, episodes.run_and_time(width), values.double()).view(-1, width)
