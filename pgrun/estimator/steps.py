"""What a user's own baseline, weights or loss term are shown of a batch."""

import dataclasses
from typing import Any

import numpy as np
import torch
from torch import Tensor

from pgrun.config.schema import Settings
from pgrun.errors import UsageError
from pgrun.rollout.batch import Batch


@dataclasses.dataclass(frozen=True)
class Steps:
    """One run's batch, its episodes end to end. Every tensor has a leading axis of steps."""

    observations: Tensor  # [steps, size], flat, as the policy saw them
    features: Tensor  # [steps, size]: the policy's memory or features, if it has any
    t: Tensor  # time within the episode, from 0
    episode: Tensor  # which of the batch's episodes, from 0
    actions: Tensor  # [steps, size], as drawn
    rewards: Tensor
    num_episodes: float  # N; for a minibatch, its share of N
    returns: Tensor  # G
    gamma: float
    group: Tensor  # which group the episode is in, from 0


@dataclasses.dataclass(frozen=True)
class ScoredSteps(Steps):
    """For a loss term. Gradients flow through all the added fields but `weights`."""

    weights: Tensor
    log_probs: Tensor
    entropy: Tensor
    outputs: Tensor  # [steps, size]: logits, then means
    parameters: Tensor  # the policy's, as one vector


def steps_of(batch: Batch, returns: np.ndarray, settings: Settings, device: str) -> Steps:
    """Copies, so that users' code cannot change the batch."""
    episode = np.arange(len(batch.lengths)).repeat(batch.lengths)
    arrays = {
        "observations": np.asarray(batch.observations), "features": batch.features,
        "t": batch.t.astype(np.int64), "episode": episode,
        "actions": batch.actions, "rewards": batch.rewards, "returns": returns,
        "group": episode // (settings.group_size or len(batch.lengths)),
    }  # fmt: skip
    tensors = {name: torch.tensor(array, device=device) for name, array in arrays.items()}
    return Steps(**tensors, num_episodes=len(batch.lengths), gamma=settings.gamma)


def per_step(values: Any, like: np.ndarray, source: str) -> np.ndarray:
    """What a user's code returned, as float32 [steps]."""
    tensor = torch.as_tensor(values)
    if tensor.shape != like.shape:
        raise UsageError(
            f"{source} must return one value for each step, shape {like.shape}, "
            f"but it returned shape {tuple(tensor.shape)}."
        )
    return tensor.detach().float().cpu().numpy().copy()
