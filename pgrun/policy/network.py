"""What the rest of pgrun asks of a network, be it the policy's or the critic's."""

import abc
import copy
from collections.abc import Callable
from itertools import pairwise
from typing import TYPE_CHECKING, NamedTuple

import numpy as np

from pgrun.kernels.each import Layout
from pgrun.kernels.simd import LANES, aligned_zeros
from pgrun.state import State

if TYPE_CHECKING:
    import torch

# From one step's inputs and the features of the step before, to its outputs and features.
Act = Callable[[np.ndarray, Layout, np.ndarray], tuple[np.ndarray, np.ndarray]]


TABLE = "table"
# A table's entries count this many times over. Each state has only its own, where a network moves many
# weights at once, so the usual learning rates would be far too slow.
TABLE_GAIN = 64.0


class Architecture(NamedTuple):
    """A multilayer perceptron, or with the activation TABLE, one layer whose input is a row's number."""

    sizes: list[int]  # the inputs, each hidden layer, the outputs
    activation: str

    def initial(self, seed: int, output_scale: float = 1.0) -> np.ndarray:
        """Draw parameters as `torch.nn.Linear` does: uniform within 1/sqrt(fan in)."""
        rng = np.random.default_rng(seed)
        layers = [
            rng.uniform(-1, 1, (fan_in + 1) * fan_out) / np.sqrt(fan_in)
            for fan_in, fan_out in pairwise(self.sizes)
        ]
        layers[-1] *= 0 if self.activation == TABLE else output_scale
        return np.concatenate(layers)


class Linearised(NamedTuple):
    """A network's outputs on a batch, and products with its Jacobian there, which reuse that pass.

    They hold until the network is next used.
    """

    outputs: np.ndarray
    vjp: Callable[[np.ndarray], np.ndarray]  # of slopes, as `Network.vjp`
    jvp: Callable[[np.ndarray], np.ndarray]  # how the outputs change along a direction [runs, size]


class Network(abc.ABC):
    """One network for each run of a population. All arrays are NumPy's, on any device.

    The last `constants` parameters are outputs themselves, the same for every input, as the log
    standard deviations are. `parameters` is [runs, size], in an order of the network's choosing and
    padded with zeros; `columns` picks out the real ones in torch's order, which checkpoints use.

    While it acts, it may also give features, which the critic reads. With `has_memory` they are its
    memory: they start as zeros and come back at the next step, so a layout's episodes must be whole.
    """

    step_cost: int  # roughly, in multiply-adds
    feature_size, has_memory = 0, False

    def __init__(
        self, initial: np.ndarray, columns: np.ndarray, outputs: int, constants: int
    ) -> None:
        self.columns, self.constants, self.num_outputs = columns, constants, outputs + constants
        size = int(columns[-1]) + 1
        self.parameters = aligned_zeros(len(initial), size + -size % LANES)
        self.parameters[:, columns] = initial

    @abc.abstractmethod
    def forward(self, inputs: np.ndarray, layout: Layout) -> np.ndarray:
        """[steps, inputs] to [steps, outputs], each run's steps through its own network."""

    @abc.abstractmethod
    def linearised(self, inputs: np.ndarray, layout: Layout) -> Linearised: ...

    def vjp(self, inputs: np.ndarray, layout: Layout, slopes: np.ndarray) -> np.ndarray:
        """[runs, size]: Σ_t slopes[t] · ∂outputs[t]/∂parameters, the vector-Jacobian product."""
        return self.linearised(inputs, layout).vjp(slopes)

    @abc.abstractmethod
    def module(self, run: int) -> "torch.nn.Module":
        """One run's network, without its constants, as an ordinary module on the CPU."""

    def frozen(self) -> Act:
        """For acting: many calls during which the parameters do not change."""
        return lambda inputs, layout, features: (self.forward(inputs, layout), features)

    def twin(self) -> "Network":
        """The same network, sharing `parameters`, for another thread to run."""
        return copy.deepcopy(self, {id(self.parameters): self.parameters})

    def state(self) -> State:
        return {"network/parameters": self.parameters.take(self.columns, 1)}

    def load_state(self, state: State) -> None:
        self.parameters[:, self.columns] = state["network/parameters"]


class Wrapped(Network):
    """Another way to run the network `inner`."""

    def __init__(self, inner: Network) -> None:
        self.inner, self.parameters, self.columns = inner, inner.parameters, inner.columns
        self.constants, self.num_outputs = inner.constants, inner.num_outputs
        self.step_cost = inner.step_cost
        self.feature_size, self.has_memory = inner.feature_size, inner.has_memory

    def module(self, run: int) -> "torch.nn.Module":
        return self.inner.module(run)

    def state(self) -> State:
        return self.inner.state()

    def load_state(self, state: State) -> None:
        self.inner.load_state(state)


class AfterHistory(Wrapped):
    """Some steps of a batch, for a network whose output at a step depends on the steps before it.

    Its outputs and slopes are those of `steps` alone. Its inputs are the rows in `history`:
    each of those steps' episodes, from its start.
    """

    def __init__(self, network: Network, layout: Layout, steps: np.ndarray) -> None:
        super().__init__(network)
        firsts, lengths = layout.first_steps, np.zeros_like(layout.lengths)
        episodes = np.searchsorted(firsts, steps, "right") - 1
        np.maximum.at(lengths, episodes, steps - firsts[episodes] + 1)
        self._layout = Layout.of_episodes(lengths)
        self.history = self._layout.rows_from(firsts[lengths > 0])
        self._chosen = np.searchsorted(self.history, steps)

    def forward(self, inputs: np.ndarray, layout: Layout) -> np.ndarray:
        return self.inner.forward(inputs, self._layout)[self._chosen]

    def linearised(self, inputs: np.ndarray, layout: Layout) -> Linearised:
        whole, chosen = self.inner.linearised(inputs, self._layout), self._chosen

        def vjp(slopes: np.ndarray) -> np.ndarray:
            everywhere = np.zeros_like(whole.outputs)
            everywhere[chosen] = slopes
            return whole.vjp(everywhere)

        return Linearised(whole.outputs[chosen], vjp, lambda towards: whole.jvp(towards)[chosen])
