"""g is the gradient of the surrogate objective, with w held constant:

    (1/N) Σ_i Σ_t ( w[i,t] log π(a[i,t] | s[i,t]) + β H(π(· | s[i,t])) )

It is a sum over time and a mean over the N episodes. β is the entropy bonus.
"""

from typing import NamedTuple

import numpy as np

from pgrun.kernels.each import PerRun, PerStep
from pgrun.kernels.link import inlined
from pgrun.policy.distribution import score
from pgrun.policy.policy import Policy
from pgrun.rollout.batch import Batch
from pgrun.updates.objective import Objective


class SurrogateTerms(NamedTuple):
    options: np.ndarray
    actions: PerStep
    allowed: PerStep
    weights: PerStep
    entropy_bonus: PerRun
    num_episodes: PerRun
    # Filled in along with the slopes, for the metrics.
    log_probs: PerStep
    entropy: PerStep


@inlined
def surrogate_slopes(
    terms: SurrogateTerms, step: int, steps: int, outputs: np.ndarray, slopes: np.ndarray
) -> None:
    weight = terms.weights[step] / terms.num_episodes
    bonus = terms.entropy_bonus / terms.num_episodes
    allowed, action = terms.allowed[step], terms.actions[step]
    terms.log_probs[step], terms.entropy[step] = score(
        terms.options, outputs, allowed, action, weight, bonus, slopes
    )


def surrogate(policy: Policy, batch: Batch, weights: np.ndarray, bonus: np.ndarray) -> Objective:
    terms = SurrogateTerms(
        policy.actions.options, batch.actions, batch.allowed, weights, bonus,
        batch.counts.astype(np.float64), log_probs=np.empty_like(weights), entropy=np.empty_like(weights),
    )  # fmt: skip
    return Objective(policy.network, batch.layout, batch.observations, surrogate_slopes, terms)
