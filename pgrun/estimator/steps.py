"""What a user's own baseline or loss term is shown of a batch."""

import dataclasses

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


def steps_of(episodes: Batch) -> Steps:
    return Steps(
        episodes.observations,
        episodes.t,
        episodes.by_episode.index,
        episodes.actions,
        episodes.rewards,
        len(episodes.lengths),
    )
