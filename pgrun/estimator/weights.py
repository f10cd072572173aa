"""w[i,t]: how strongly each step's action is made more likely."""

import math

import numpy as np

from pgrun.kernels.each import Layout, PerRun, PerStep, each_episode, each_run
from pgrun.policy.normaliser import mean_and_variance


def step_weights(
    kind: str, layout: Layout, advantages: np.ndarray, gamma: np.ndarray, normalize: bool
) -> np.ndarray:
    """From the advantages A[t] = G[t] − b[t]:

    total             w[t] = A[0]
    to_go             w[t] = A[t]
    discounted_to_go  w[t] = γ^t A[t]
    """
    if kind == "total":
        advantages = advantages[layout.first_steps].repeat(layout.lengths)
    if normalize:
        advantages = normalised(layout, advantages)
    return discounted(layout, advantages, gamma) if kind == "discounted_to_go" else advantages


@each_episode
def discounted(advantages: PerStep, gamma: PerRun[float], out: PerStep) -> None:
    """γ^t A[t]"""
    discount = 1.0
    for t in range(len(advantages)):
        out[t] = discount * advantages[t]
        discount *= gamma


@each_run
def normalised(advantages: PerStep, out: PerStep) -> None:
    """(A − mean) / deviation, over the batch's steps. Equal advantages give 0."""
    mean, variance = mean_and_variance(advantages)
    deviation = max(math.sqrt(variance), 1e-30)
    for step in range(len(advantages)):
        out[step] = (advantages[step] - mean) / deviation
