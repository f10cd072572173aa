"""w[i,t]: how strongly each step's action is made more likely."""

import math

import numpy as np

from pgrun.kernels.each import Layout, PerEpisode, PerRun, PerStep, each_episode, each_run
from pgrun.policy.normaliser import mean_and_variance


def step_weights(
    kind: str,
    layout: Layout,
    returns: np.ndarray,
    baseline: np.ndarray,
    gamma: np.ndarray,
    normalize: bool,
) -> np.ndarray:
    """From the advantages A[t] = G[t] − b[t]:

    total             w[t] = A[0]
    to_go             w[t] = A[t]
    discounted_to_go  w[t] = γ^t A[t]
    """
    advantages = subtracted(layout, returns, baseline, kind == "total")
    if normalize:
        advantages = normalised(layout, advantages, returns)
    return discounted(layout, advantages, gamma) if kind == "discounted_to_go" else advantages


@each_episode
def subtracted(returns: PerStep, baseline: PerStep, is_total: bool, out: PerStep) -> None:
    for t in range(len(returns)):
        out[t] = returns[0] - baseline[0] if is_total else returns[t] - baseline[t]


@each_episode
def discounted(advantages: PerStep, gamma: PerRun[float], out: PerStep) -> None:
    """γ^t A[t]"""
    discount = 1.0
    for t in range(len(advantages)):
        out[t] = discount * advantages[t]
        discount *= gamma


@each_run
def normalised(advantages: PerStep, returns: PerStep, out: PerStep) -> None:
    """(A − mean) / deviation, over the batch's steps.

    Equal returns give 0. All that varies then is the baseline's error, which must not be magnified.
    """
    mean, variance = mean_and_variance(advantages)
    deviation = max(math.sqrt(variance), 1e-30) if mean_and_variance(returns)[1] else math.inf
    for step in range(len(advantages)):
        out[step] = (advantages[step] - mean) / deviation


@each_run
def ignore_if_alike(
    rewards: PerStep, lengths: PerEpisode, uses_critic: PerRun[bool], weights: PerStep
) -> None:
    """Equal rewards, in episodes of equal length, favour no action. But a G with V in it still varies.

    Normalised, those errors would move the policy at full speed, until it no longer explored. If the
    rewards are positive, the policy has learned to last, and the critic's word on danger is worth having.
    """
    is_alike = min(lengths) == max(lengths) and not mean_and_variance(rewards)[1]
    if uses_critic and is_alike and rewards[0] <= 0:
        for step in range(len(weights)):
            weights[step] = 0
