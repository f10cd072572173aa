"""`net=gru` on the CPU: kernels for the part that goes step by step, where torch is slow.

With the input's share of each gate already in x = W_i s + b_i, and u = W_h h + b_h:

    r = σ(x_r + u_r)     z = σ(x_z + u_z)     n = tanh(x_n + r u_n)     h′ = (1 − z) n + z h

Arrays with an entry for each gate hold r, z and n side by side, as torch's do.
"""

import functools
import math
from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor, nn

from pgrun.kernels.each import Layout, PerStep, each_episode, each_run
from pgrun.kernels.link import inlined
from pgrun.policy.module_network import ModuleNetwork
from pgrun.policy.network import Act
from pgrun.policy.torch_network import copy_into


@inlined
def _add_weighted_rows(vector: np.ndarray, matrix: np.ndarray, out: np.ndarray) -> None:
    for row in range(len(vector)):
        factor, weights = vector[row], matrix[row]
        for column in range(len(out)):
            out[column] += factor * weights[column]


@inlined
def _sigmoid(x: np.float32) -> np.float32:
    return np.float32(1) / (np.float32(1) + np.float32(math.exp(-x)))


@inlined
def _affine(
    vector: np.ndarray, transposed: np.ndarray, biases: np.ndarray, out: np.ndarray
) -> None:
    for column in range(len(out)):
        out[column] = biases[column]
    _add_weighted_rows(vector, transposed, out)


@each_run
def linear(inputs: PerStep, transposed: np.ndarray, biases: np.ndarray, outputs: PerStep) -> None:
    for row in range(len(inputs)):
        _affine(inputs[row], transposed, biases, outputs[row])


class Unrolled(NamedTuple):
    before: PerStep  # h. The caller gives each episode's first
    after: PerStep  # h′
    z: PerStep
    by_u: PerStep  # ∂h′/∂u


@each_episode
def unroll(
    x: PerStep, transposed: np.ndarray, biases: np.ndarray, u: np.ndarray, steps: Unrolled
) -> None:
    """Fills in `steps`. `u` is room to work in."""
    size = steps.before.shape[1]
    for t in range(len(x)):
        h, by_u = steps.before[t], steps.by_u[t]
        if t > 0:
            for i in range(size):
                h[i] = steps.after[t - 1, i]
        _affine(h, transposed, biases, u)
        for i in range(size):
            r, z = _sigmoid(x[t, i] + u[i]), _sigmoid(x[t, size + i] + u[size + i])
            n = math.tanh(x[t, 2 * size + i] + r * u[2 * size + i])
            steps.after[t, i], steps.z[t, i] = (1 - z) * n + z * h[i], z
            by_u[2 * size + i] = (1 - z) * (1 - n * n) * r
            by_u[size + i] = (h[i] - n) * z * (1 - z)
            by_u[i] = by_u[2 * size + i] * u[2 * size + i] * (1 - r)


@each_episode
def carry_forward(
    steps: Unrolled, transposed: np.ndarray, du: np.ndarray, changes: PerStep
) -> None:
    """Each step's memory also changes through the one before: dh′ += z dh + ∂h′/∂u W_h dh."""
    size = changes.shape[1]
    for t in range(1, len(changes)):
        for k in range(len(du)):
            du[k] = 0
        _add_weighted_rows(changes[t - 1], transposed, du)
        for i in range(size):
            changes[t, i] += steps.z[t, i] * changes[t - 1, i]
            for k in range(i, 3 * size, size):
                changes[t, i] += steps.by_u[t, k] * du[k]


@each_episode
def carry_back(steps: Unrolled, weights: np.ndarray, du: np.ndarray, slopes: PerStep) -> None:
    """The transpose of `carry_forward`: backpropagation through time."""
    size = slopes.shape[1]
    for t in range(len(slopes) - 1, 0, -1):
        for i in range(size):
            slopes[t - 1, i] += steps.z[t, i] * slopes[t, i]
            for k in range(i, 3 * size, size):
                du[k] = steps.by_u[t, k] * slopes[t, i]
        _add_weighted_rows(du, weights, slopes[t - 1])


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
