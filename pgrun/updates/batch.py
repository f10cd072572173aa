"""`update=batch`: one step along the whole batch's gradient. The other rules build on its class."""

from collections.abc import Iterator, Sequence

import numpy as np

from pgrun.config.schema import Settings
from pgrun.policy.distribution import mean_kl
from pgrun.updates.objective import Objective
from pgrun.updates.optimisers import Optimiser

_MOST_KL = 0.1


class BatchUpdate:
    def __init__(self, runs: Sequence[Settings], optimiser: Optimiser) -> None:
        self.runs, self.optimiser = runs, optimiser

    def update(
        self, objective: Objective, gradient: np.ndarray, rates: np.ndarray, updates: np.ndarray
    ) -> dict[str, np.ndarray]:
        """`gradient` is the objective's, at the parameters that played the batch.

        `rates` and `updates`, which counts this one, are [runs], as is each metric that it returns.
        """
        self.optimiser.ascend(gradient, objective.layout, rates)
        return {}


def in_parts(
    whole: Objective, outputs: np.ndarray, gradient: np.ndarray, sizes: np.ndarray
) -> Iterator[tuple[Objective, np.ndarray, np.ndarray]]:
    """`split_long_batches`: each part, with its outputs and gradient after the steps on earlier parts.

    Its weights become w π(a) / π_old(a), so that its gradient still has the mean that it should. A run
    leaves off once its policy is too far from the one that played for that ratio to be of use.
    """
    terms, within_kl = whole.terms, whole.layout.counts > 0
    for is_chosen in whole.turns(sizes):
        if is_chosen is None:
            yield whole, outputs, gradient
            return
        part = whole.minibatch(is_chosen)
        kl = mean_kl(
            part.layout, terms.options, part.terms.allowed, outputs[is_chosen], part.outputs()
        )
        within_kl &= kl <= _MOST_KL
        if not (is_chosen := is_chosen & within_kl.repeat(whole.layout.steps)).any():
            return
        part = whole.minibatch(is_chosen)
        part.slopes(now := part.outputs())  # for the log-probabilities
        part.terms.weights[:] *= np.exp(part.terms.log_probs - terms.log_probs[is_chosen])
        yield part, now, part.gradient(now)
