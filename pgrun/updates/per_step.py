"""`update=per_step`, the textbook's pseudocode: a step for each t of a single episode, in order."""

from typing import Any

import numpy as np

from pgrun.kernels.each import Layout, PerRun, PerStep
from pgrun.policy.mlp import CompiledMlp
from pgrun.policy.mlp_kernels import Mlp, forward, vjp
from pgrun.updates.batch import BatchUpdate
from pgrun.updates.objective import Objective, linked, slopes_at
from pgrun.updates.optimisers import Optimiser, OptimiserArrays, ascend


class PerStepUpdate(BatchUpdate):
    def update(
        self, objective: Objective, gradient: np.ndarray, rates: np.ndarray, updates: np.ndarray
    ) -> dict[str, np.ndarray]:
        step_through(objective, self.optimiser, rates)
        return {}


def step_through(objective: Objective, optimiser: Optimiser, rates: np.ndarray) -> np.ndarray:
    """Returns the outputs that the network gave at each t, just before that t's step."""
    network, layout = objective.network, objective.layout
    outputs = np.empty((len(objective.inputs), network.num_outputs), np.float32)
    if objective.is_compiled:  # a call from Python for each t would cost ten times the arithmetic
        assert isinstance(network, CompiledMlp)
        return linked(_step_through, objective.slopes_at)(
            layout, network.for_thread(), optimiser.arrays, rates, objective.terms, objective.inputs,
            np.empty_like(outputs[:1]), np.empty_like(network.parameters[0]), outputs,
        )  # fmt: skip
    first_steps, steps = layout.first_steps, layout.steps
    for t in range(steps.max()):
        rows = first_steps[layout.lengths > t] + t
        now = objective.select(rows, Layout.of_runs((steps > t).astype(np.int64)))
        outputs[rows] = now.outputs()
        optimiser.ascend(now.gradient(outputs[rows]), now.layout, rates)
    return outputs


def _step_through(
    mlp: Mlp,
    arrays: OptimiserArrays,
    rate: PerRun[float],
    terms: Any,
    inputs: PerStep,
    slopes: np.ndarray,
    gradient: np.ndarray,
    outputs: PerStep,
) -> None:
    for t in range(len(inputs)):
        forward(mlp, arrays.parameters, inputs[t : t + 1], outputs[t : t + 1])
        slopes_at(terms, t, outputs[t], slopes[0])
        for index in range(len(gradient)):
            gradient[index] = 0
        vjp(mlp, arrays.parameters, inputs[t : t + 1], slopes, gradient)
        ascend(arrays, gradient, rate)
