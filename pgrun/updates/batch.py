"""`update=batch`: one step along the whole batch's gradient. The other rules build on its class."""

from collections.abc import Iterator, Sequence

import numpy as np

from pgrun.config.schema import Settings
from pgrun.policy.distribution import mean_kl
from pgrun.updates.minibatches import climb, new_plan
from pgrun.updates.objective import Objective
from pgrun.updates.optimisers import Optimiser

_MOST_KL = 0.1


class BatchUpdate:
    def __init__(self, runs: Sequence[Settings], optimiser: Optimiser) -> None:
        self.runs, self.optimiser = runs, optimiser

    def gradient(self, objective: Objective, outputs: np.ndarray) -> np.ndarray:
        return objective.gradient(outputs)

    def update(
        self,
        objective: Objective,
        outputs: np.ndarray,
        gradient: np.ndarray,
        rates: np.ndarray,
        updates: np.ndarray,
    ) -> dict[str, np.ndarray]:
        """`outputs` and `gradient` are the objective's, at the present parameters.

        `rates` and `updates`, which counts this one, are [runs], as is each metric that it returns.
        """
        self.optimiser.ascend(gradient, objective.layout, rates)
        return {}


class PerStepUpdate(BatchUpdate):
    """`update=per_step`, the textbook's pseudocode: a step for each t of a single episode, in order."""

    def update(
        self,
        objective: Objective,
        outputs: np.ndarray,
        gradient: np.ndarray,
        rates: np.ndarray,
        updates: np.ndarray,
    ) -> dict[str, np.ndarray]:
        climb(objective, self.optimiser, new_plan(len(rates)), rates)
        return {}


def in_parts(
    whole: Objective, outputs: np.ndarray, sizes: np.ndarray
) -> Iterator[tuple[Objective, np.ndarray]]:
    """`split_long_batches`: each part, with its outputs after the steps on earlier parts.

    Its weights become w π(a) / π_old(a), so that its gradient still has the mean that it should. A run
    leaves off once its policy is too far from the one that played for that ratio to be of use.
    """
    turns, terms, within_kl = whole.turns(sizes), whole.terms, whole.layout.counts > 0
    if (is_chosen := next(turns)) is None:
        yield whole, outputs
        return
    whole.slopes(outputs)  # for the log-probabilities
    yield whole.minibatch(is_chosen), outputs[is_chosen]
    for is_chosen in turns:
        now = (part := whole.minibatch(is_chosen)).outputs()
        kl = mean_kl(part.layout, terms.options, part.terms.allowed, outputs[is_chosen], now)
        within_kl &= kl <= _MOST_KL
        if not (stays := within_kl.repeat(part.layout.steps)).any():
            return
        part, now = (part, now) if stays.all() else (part.minibatch(stays), now[stays])
        old_log_probs = part.terms.log_probs.copy()
        part.slopes(now)
        part.terms.weights[:] *= np.exp(part.terms.log_probs - old_log_probs)
        yield part, now
