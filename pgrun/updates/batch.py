"""`update=batch`: one step along the whole batch's gradient. The other rules build on its class."""

from collections.abc import Sequence

import numpy as np

from pgrun.config.schema import Settings
from pgrun.updates.objective import Objective
from pgrun.updates.optimisers import Optimiser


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
