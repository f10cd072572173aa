"""Returns. Each function gives [steps]; `gamma` and `gae_lambda` are [runs]."""

import numpy as np
import torch
from torch import Tensor

from pgrun.rollout.batch import Batch


def reward_to_go(episodes: Batch, gamma: np.ndarray) -> Tensor:
    """G[t] = Σ_{k≥t} γ^(k−t) r[k]"""
    return _discounted_sum(episodes, episodes.rewards, gamma)


def lambda_return(
    episodes: Batch,
    gamma: np.ndarray,
    gae_lambda: np.ndarray,
    values: Tensor,
    final_values: Tensor,
) -> Tensor:
    """G[t] = r[t] + γ ((1−λ) V[t+1] + λ G[t+1]), with G = V = `final_values` after the last step.

    G − V is the generalised advantage estimate (Schulman et al., 2016). At λ = 1, with final values
    of 0, G is exactly the reward to go.
    """
    future = values.roll(-1) * episodes.by_run.spread_from_host(gamma * (1 - gae_lambda))
    discounts = torch.as_tensor(gamma[episodes.run], dtype=torch.float32, device=episodes.device)
    future[episodes.by_episode.last] = discounts * final_values
    return _discounted_sum(episodes, episodes.rewards + future, gamma * gae_lambda)


def discount_since_start(episodes: Batch, gamma: np.ndarray) -> Tensor:
    """γ^t, by repeated multiplication: `pow` rounds differently from one place to the next."""
    powers = gamma[:, None].repeat(episodes.by_episode.longest, axis=1)
    powers[:, 0] = 1
    table = torch.as_tensor(powers.cumprod(1), dtype=torch.float32, device=episodes.device)
    return table.take(episodes.run_and_time(table.shape[1]))


def _discounted_sum(episodes: Batch, rewards: Tensor, discount: np.ndarray) -> Tensor:
    return episodes.by_episode.discounted_sum(rewards, discount[episodes.run])
