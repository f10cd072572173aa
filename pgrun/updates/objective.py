"""What an update rule climbs: a sum over a batch's steps, known by its slope at the network's outputs."""

import dataclasses
import functools
from collections.abc import Callable, Iterator
from typing import Any, Self

import numpy as np

from pgrun.kernels.each import ForEach, Layout, PerStep, each_run, take
from pgrun.kernels.link import Function
from pgrun.policy.mlp import CompiledMlp
from pgrun.policy.network import AfterHistory, Linearised, Network

Vjp = Callable[[np.ndarray], np.ndarray]
slopes_at: Any = None  # stands for an objective's own function, and is bound when it is linked


def _all_slopes(terms: Any, outputs: PerStep, slopes: PerStep) -> None:
    for step in range(len(outputs)):
        slopes_at(terms, step, len(outputs), outputs[step], slopes[step])


@functools.cache
def linked(function: Function, slopes_at: Function) -> ForEach:
    return each_run(function, slopes_at=slopes_at)


@dataclasses.dataclass
class Objective:
    """A step's slopes are ∂objective/∂outputs, one for each of the network's outputs at that step.

    `slopes_at(terms, step, steps, outputs, slopes)` writes them, for one of the `steps` in the sum. It
    is `surrogate_slopes` for the policy, and `error_slopes` for the critic. `terms` is a NamedTuple of
    whatever else that function needs.
    """

    network: Network
    layout: Layout
    inputs: np.ndarray
    slopes_at: Function
    terms: Any
    latest_extra_loss: float | None = None  # if there is a loss term

    @property
    def is_compiled(self) -> bool:
        """Whether kernels can do all of `gradient`."""
        return isinstance(self.network, CompiledMlp)

    def outputs(self) -> np.ndarray:
        return self.network.forward(self.inputs, self.layout)

    def slopes(self, outputs: np.ndarray) -> np.ndarray:
        all_slopes = linked(_all_slopes, self.slopes_at)
        return all_slopes(self.layout, self.terms, outputs, np.empty_like(outputs))

    def linearised(self) -> Linearised:
        return self.network.linearised(self.inputs, self.layout)

    def gradient(self, outputs: np.ndarray, vjp: Vjp | None = None) -> np.ndarray:
        """[runs, size], by the chain rule. `outputs` are the network's at its present parameters."""
        return (vjp or self._vjp)(self.slopes(outputs))

    def _vjp(self, slopes: np.ndarray) -> np.ndarray:
        return self.network.vjp(self.inputs, self.layout, slopes)

    def extra_loss(self, outputs: np.ndarray) -> float:
        """What a user's loss term takes off the sum."""
        return 0.0

    @functools.cached_property
    def _run_of_each_step(self) -> np.ndarray:
        return self.layout.runs.repeat(self.layout.lengths)

    def minibatch(self, is_chosen: np.ndarray) -> Self:
        """The sum over the flagged steps, which may be none of some runs'."""
        runs, steps = self._run_of_each_step, is_chosen.nonzero()[0]
        return self.select(
            steps, Layout.of_runs(np.bincount(runs[steps], minlength=len(self.layout.counts)))
        )

    def turns(self, sizes: np.ndarray) -> Iterator[Any]:
        """Flags for each part, with a run's steps dealt in turn to as many parts as have its size.

        None stands for the whole, as with a size of 0, or a memory, which needs whole episodes.
        """
        if sizes[0] and not self.network.has_memory:
            counts = (self.layout.steps // sizes).clip(1)
            if counts.max() > 1:
                turns = self.layout.places % counts[self._run_of_each_step]
                return (turns == turn for turn in range(counts.max()))
        return iter([None])

    def select(self, steps: np.ndarray, layout: Layout) -> Self:
        """The sum over these steps alone."""
        network, rows = self.network, steps
        if network.has_memory:
            network = AfterHistory(network, self.layout, steps)
            rows = network.history
        return dataclasses.replace(
            self,
            network=network,
            layout=layout,
            inputs=self.inputs[rows],
            terms=take(self.terms, steps),
        )
