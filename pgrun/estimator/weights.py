"""w[i,t]: how strongly each step's action is made more likely. All tensors are [steps]."""

import numpy as np
from torch import Tensor

from pgrun.estimator.returns import discount_since_start
from pgrun.rollout.batch import Batch


def step_weights(
    kind: str, episodes: Batch, advantages: Tensor, gamma: np.ndarray, normalize: bool
) -> Tensor:
    """From the advantages A[t] = G[t] − b[t]:

    total             w[t] = A[0]
    to_go             w[t] = A[t]
    discounted_to_go  w[t] = γ^t A[t]
    """
    if kind == "total":
        advantages = episodes.by_episode.spread(advantages[episodes.by_episode.first])
    if normalize:
        advantages = normalised(episodes, advantages)
    if kind == "discounted_to_go":
        return advantages * discount_since_start(episodes, gamma)
    return advantages


def normalised(episodes: Batch, advantages: Tensor) -> Tensor:
    """(A − mean) / deviation, over the steps of each run's batch. Equal advantages give 0."""
    runs = episodes.by_run
    mean, variance = runs.mean_and_variance(advantages[:, None])[:, :, 0]
    deviation = variance.sqrt().float().clamp(min=1e-30)
    return (advantages - runs.spread(mean.float())) / runs.spread(deviation)
