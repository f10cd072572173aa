"""`update=batch`: one step along the whole batch's gradient."""

import numpy as np

from pgrun.updates.objective import Objective
from pgrun.updates.optimisers import Optimiser


def update(
    objective: Objective, gradient: np.ndarray, optimiser: Optimiser, rates: np.ndarray
) -> None:
    optimiser.ascend(gradient, objective.layout, rates)
