"""What a user's own baseline, weights or loss term are shown of a batch."""

import dataclasses

from torch import Tensor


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
