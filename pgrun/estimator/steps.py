"""What a user's own baseline or loss term is shown of a batch."""

import dataclasses
from typing import Any

import numpy as np
import torch
from torch import Tensor

from pgrun.rollout.batch import Batch


@dataclasses.dataclass(frozen=True)
class Steps:
    """One run's batch, its episodes end to end. Every tensor has a leading axis of steps."""

    observations: Tensor  # [steps, size], flat, as the policy saw them
    t: Tensor  # time within the episode, from 0
    episode: Tensor  # which of the batch's episodes, from 0
    actions: Tensor  # [steps, size], as drawn
    rewards: Tensor
    num_episodes: int


@dataclasses.dataclass(frozen=True)
class ScoredSteps(Steps):
    """For a loss term. Gradients flow through all the added fields but `weights`."""

    weights: Tensor
    log_probs: Tensor
    entropy: Tensor
    outputs: Tensor  # [steps, size]: logits, then means
    parameters: Tensor  # the policy's, as one vector


def steps_of(batch: Batch, device: str) -> Steps:
    """Copies, so that users' code cannot change the batch."""
    episode = np.arange(len(batch.lengths)).repeat(batch.lengths)
    arrays = batch.observations, batch.t.astype(np.int64), episode, batch.actions, batch.rewards
    tensors: Any = (torch.tensor(array, device=device) for array in arrays)
    return Steps(*tensors, num_episodes=len(batch.lengths))  # type: ignore[misc]
