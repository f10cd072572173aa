"""Networks that torch runs and differentiates, on the CPU or a GPU."""

import abc
import functools
from collections.abc import Callable
from itertools import pairwise

import numpy as np
import torch
from torch import Tensor, nn

from pgrun.kernels.each import Layout, add_rows
from pgrun.policy.network import TABLE, TABLE_GAIN, Act, Architecture, Linearised, Network
from pgrun.state import State


class TorchNetwork(Network):
    """`tensors` are the device's copy of the parameters, in order and without the constants."""

    def __init__(
        self, tensors: list[Tensor], initial: np.ndarray, outputs: int, constants: int
    ) -> None:
        size = initial.shape[1]
        super().__init__(initial, np.arange(size), outputs, constants)
        self._tensors, self._device = tensors, tensors[0].device
        self._trained, self._constant = slice(size - constants), slice(size - constants, size)

    def state(self) -> State:
        """`columns` are all in order here, and a slice is far quicker."""
        return {"network/parameters": self.parameters[:, : len(self.columns)].copy()}

    def load_state(self, state: State) -> None:
        self.parameters[:, : len(self.columns)] = state["network/parameters"]

    @abc.abstractmethod
    def compute(self, inputs: Tensor, layout: Layout) -> Tensor:
        """The outputs, from `tensors`."""

    def step(
        self, inputs: Tensor, layout: Layout, memory: Tensor | None
    ) -> tuple[Tensor, Tensor | None]:
        """The outputs and features at one step of some episodes."""
        return self.compute(inputs, layout), None

    def frozen(self) -> Act:
        copy_into(self._tensors, self.parameters[:, self._trained])

        def act(
            inputs: np.ndarray, layout: Layout, before: np.ndarray
        ) -> tuple[np.ndarray, np.ndarray]:
            # A copy, since a module may change its memory in place.
            memory = torch.tensor(before, device=self._device) if self.has_memory else None
            with torch.no_grad():
                outputs, features = self.step(
                    torch.as_tensor(inputs, device=self._device), layout, memory
                )
            after = before if features is None else features.cpu().numpy()
            return self._with_constants(outputs, self.parameters, layout), after

        return act

    def _with_constants(
        self, outputs: Tensor, parameters: np.ndarray, layout: Layout
    ) -> np.ndarray:
        parts = [outputs.cpu().numpy()]
        if self.constants:
            parts.append(parameters[:, self._constant].repeat(layout.steps, 0))
        return np.concatenate(parts, axis=1, dtype=np.float32)

    def forward(self, inputs: np.ndarray, layout: Layout) -> np.ndarray:
        copy_into(self._tensors, self.parameters[:, self._trained])
        with torch.no_grad():
            outputs = self.compute(torch.as_tensor(inputs, device=self._device), layout)
        return self._with_constants(outputs, self.parameters, layout)

    def linearised(self, inputs: np.ndarray, layout: Layout) -> Linearised:
        copy_into(self._tensors, self.parameters[:, self._trained])
        outputs = self.compute(torch.as_tensor(inputs, device=self._device), layout)
        pull_back = functools.partial(
            torch.autograd.grad, outputs, self._tensors, retain_graph=True, materialize_grads=True
        )

        def vjp(slopes: np.ndarray) -> np.ndarray:
            own = torch.as_tensor(slopes[:, : outputs.shape[1]], device=self._device)
            return self._as_gradient(pull_back(own), layout, slopes)

        @functools.cache
        def pulled_back() -> tuple[Tensor, Tensor]:
            u = torch.zeros_like(outputs).requires_grad_()
            parts = pull_back(u, create_graph=True)
            return torch.cat([part.reshape(len(self.parameters), -1) for part in parts], 1), u

        def jvp(direction: np.ndarray) -> np.ndarray:
            """Jᵀu is linear in u, so differentiating vᵀJᵀu by u gives Jv."""
            v = torch.as_tensor(direction[:, self._trained], device=self._device)
            (changes,) = torch.autograd.grad(*pulled_back(), v, retain_graph=True)
            return self._with_constants(changes, direction, layout)

        return Linearised(self._with_constants(outputs.detach(), self.parameters, layout), vjp, jvp)

    def _as_gradient(
        self, parts: tuple[Tensor, ...], layout: Layout, slopes: np.ndarray
    ) -> np.ndarray:
        runs, computed = len(self.parameters), self.num_outputs - self.constants
        gradient = np.zeros(self.parameters.shape, np.float32)
        places = torch.from_numpy(gradient[:, self._trained]).split(
            [p.numel() // runs for p in parts], 1
        )
        for place, part in zip(places, parts, strict=True):
            place.copy_(part.reshape(runs, -1))
        sums = add_rows(layout, slopes, np.zeros((runs, slopes.shape[1]), np.float32))
        gradient[:, self._constant] = sums[:, computed:]
        return gradient


@torch.no_grad()
def copy_into(tensors: list[Tensor], parameters: np.ndarray) -> None:
    """From [runs, size]. Each tensor keeps its own storage, as torch.export wants."""
    whole = torch.as_tensor(parameters, device=tensors[0].device)
    parts = whole.split([tensor.numel() // len(whole) for tensor in tensors], dim=1)
    for tensor, part in zip(tensors, parts, strict=True):
        tensor.copy_(part.reshape(tensor.shape))


ACTIVATIONS: dict[str, Callable[[], nn.Module]] = {
    "relu": functools.partial(nn.ReLU, inplace=True),
    "tanh": nn.Tanh,
}


def dense_layers(sizes: list[int], activation: str) -> list[nn.Module]:
    """A linear layer and its activation, from each size to the next."""
    pairs = [(nn.Linear(*pair), ACTIVATIONS[activation]()) for pair in pairwise(sizes)]
    return [layer for pair in pairs for layer in pair]


class TorchMlp(TorchNetwork):
    """Each layer of the whole population is one batched product."""

    def __init__(
        self, architecture: Architecture, initial: np.ndarray, constants: int, device: str
    ) -> None:
        self._architecture = architecture
        sizes = list(pairwise(architecture.sizes))
        shapes = [shape for fan_in, units in sizes for shape in ((units, fan_in), (1, units))]
        tensors = [torch.empty(len(initial), *s, device=device).requires_grad_() for s in shapes]
        self._layers = list(zip(tensors[::2], tensors[1::2], strict=True))
        super().__init__(tensors, initial, architecture.sizes[-1], constants)
        self.step_cost = initial.shape[1]

    def compute(self, inputs: Tensor, layout: Layout) -> Tensor:
        if len(layout.counts) == 1:
            return self._layers_on(inputs[None])[0]
        steps = layout.steps  # they differ between runs, so each is padded to the most
        is_real = np.arange(steps.max()) < steps[:, None]
        rows = torch.as_tensor(np.flatnonzero(is_real), device=self._device)
        padded = inputs.new_zeros(is_real.size, inputs.shape[1]).index_copy_(0, rows, inputs)
        return (
            self._layers_on(padded.unflatten(0, is_real.shape)).flatten(0, 1).index_select(0, rows)
        )

    def _layers_on(self, values: Tensor) -> Tensor:
        """[runs, steps, inputs] to [runs, steps, outputs]."""
        for index, (weights, biases) in enumerate(self._layers):
            if self._architecture.activation == TABLE:
                return biases + TABLE_GAIN * weights.mT.take_along_dim(values.long(), 1)
            values = ACTIVATIONS[self._architecture.activation]()(values) if index else values
            values = torch.baddbmm(biases, values, weights.mT)
        return values

    def module(self, run: int) -> nn.Module:
        return as_layers(self._architecture, self.parameters[run])


class Table(nn.Linear):
    def forward(self, states: Tensor) -> Tensor:
        return self.bias + TABLE_GAIN * self.weight.T[states[:, 0].long()]


def as_layers(architecture: Architecture, parameters: np.ndarray) -> nn.Module:
    """One run's network as ordinary layers. Parameters past theirs are ignored."""
    with torch.random.fork_rng(devices=[]):
        is_table, sizes = architecture.activation == TABLE, architecture.sizes
        module = nn.Sequential(
            *([Table(sizes[0], sizes[1])] if is_table else dense_layers(*architecture)[:-1])
        )
    tensors: list[Tensor] = list(module.parameters())
    copy_into(tensors, parameters[None, : sum(tensor.numel() for tensor in tensors)])
    return module
