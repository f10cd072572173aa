"""`net=gru`: a policy that remembers, with a gated recurrent unit (Cho et al., 2014)."""

import functools
from collections.abc import Callable
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from pgrun.kernels.each import Layout
from pgrun.policy.gru_kernels import Unrolled, carry_back, carry_forward, linear, unroll
from pgrun.policy.module_network import ModuleNetwork
from pgrun.policy.network import Act
from pgrun.policy.torch_network import copy_into, dense_layers


class Gru(nn.Module):
    """The last of `hidden` is the size of the memory. Any others are dense layers before it."""

    def __init__(
        self, input_size: int, num_outputs: int, hidden: list[int], activation: str
    ) -> None:
        super().__init__()
        *sizes, self.memory_size = input_size, *hidden
        self.before = nn.Sequential(*dense_layers(sizes, activation))
        self.cell = nn.GRUCell(sizes[-1], self.memory_size)
        self.head = nn.Linear(self.memory_size, num_outputs)

    def forward(self, observations: Tensor, memory: Tensor) -> tuple[Tensor, Tensor]:
        memory = self.cell(self.before(observations.flatten(1)), memory)
        return self.head(memory), memory


# A larger memory is left to torch, whose products over several episodes then outweigh its calls.
LARGEST_COMPILED_MEMORY = 128

InPlace = Callable[[np.ndarray], np.ndarray]


class _LinearMap(torch.autograd.Function):
    """Its derivative is its transpose, whose derivative is the map again, as `jvp` needs."""

    @staticmethod
    def forward(context: Any, values: Tensor, apply: InPlace, transposed: InPlace) -> Tensor:
        context.maps = transposed, apply
        return torch.from_numpy(apply(values.detach().numpy().copy()))

    @staticmethod
    def backward(context: Any, slopes: Tensor) -> tuple[Tensor, None, None]:
        return _LinearMap.apply(slopes, *context.maps), None, None


class CompiledGru(ModuleNetwork):
    """On the CPU, without a call to torch for each time step.

    For learning, a kernel finds the memory before each step. Given those, torch runs the module on
    all steps at once, and two more kernels carry its derivatives from step to step.
    """

    def compute(self, inputs: Tensor, layout: Layout) -> Tensor:
        gru: Any = self._module[1]
        cell, inputs = gru.cell, gru.before(inputs)
        x = nn.functional.linear(inputs, cell.weight_ih, cell.bias_ih).detach().numpy()
        transposed, biases = _for_kernels(cell.weight_hh, cell.bias_hh)
        steps = _unrolled(
            layout, x, transposed, biases, np.zeros((len(x), gru.memory_size), x.dtype)
        )
        if not torch.is_grad_enabled():
            return gru.head(torch.from_numpy(steps.after))

        memory, room = cell(inputs, torch.from_numpy(steps.before)), np.empty_like(biases)
        # This is 0, but its derivative is the whole memory's, through all the steps before.
        change = _LinearMap.apply(
            memory - memory.detach(),
            lambda changes: carry_forward(layout, steps, transposed, room, changes),
            lambda slopes: carry_back(layout, steps, transposed.T.copy(), room, slopes),
        )
        return gru.head(memory.detach() + change)

    def frozen(self) -> Act:
        copy_into(self._tensors, self.parameters[:, self._trained])
        gru: Any = self._module[1]
        of_inputs = _for_kernels(gru.cell.weight_ih, gru.cell.bias_ih)
        of_memory = _for_kernels(gru.cell.weight_hh, gru.cell.bias_hh)
        head, head_biases = _for_kernels(gru.head.weight, gru.head.bias)
        # A constant is an output with a bias and no weights.
        head = np.pad(head, [(0, 0), (0, self.constants)])
        head_biases = np.concatenate([head_biases, self.parameters[0, self._constant]])
        one_step_each = functools.cache(lambda count: Layout.of_episodes(np.ones(count, np.int64)))
        dense = torch.no_grad()(gru.before) if len(gru.before) else None

        def act(inputs: np.ndarray, _: Layout, before: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
            layout = one_step_each(len(inputs))
            inputs = dense(torch.from_numpy(inputs)).numpy() if dense else inputs
            after = _unrolled(layout, _linear(layout, inputs, *of_inputs), *of_memory, before).after
            return _linear(layout, after, head, head_biases), after

        return act


def _for_kernels(weights: Tensor, biases: Tensor) -> tuple[np.ndarray, np.ndarray]:
    return weights.detach().numpy().T.copy(), biases.detach().numpy()


def _linear(
    layout: Layout, inputs: np.ndarray, transposed: np.ndarray, biases: np.ndarray
) -> np.ndarray:
    outputs = np.empty((len(inputs), len(biases)), np.float32)
    return linear(layout, inputs, transposed, biases, outputs)


def _unrolled(
    layout: Layout, x: np.ndarray, transposed: np.ndarray, biases: np.ndarray, before: np.ndarray
) -> Unrolled:
    steps = Unrolled(before, np.empty_like(before), np.empty_like(before), np.empty_like(x))
    return unroll(layout, x, transposed, biases, np.empty_like(biases), steps)
