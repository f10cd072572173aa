"""A multilayer perceptron for every run of a population, differentiable by torch."""

from collections.abc import Sequence
from itertools import pairwise
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from pgrun.kernels.link import cpu_kernel
from pgrun.kernels.matmul import RELU, TANH
from pgrun.kernels.segments import Segments
from pgrun.kernels.simd import LANES
from pgrun.kernels.threads import Threads
from pgrun.policy import mlp_kernels
from pgrun.policy.mlp_kernels import BIASES, WEIGHTS
from pgrun.policy.parameters import copy_into
from pgrun.policy.steps_last import steps_last

_ACTIVATIONS = {"relu": (RELU, nn.ReLU), "tanh": (TANH, nn.Tanh)}
# A run's gradient is summed over chunks of this many steps, in order, whatever the thread count.
_CHUNK_STEPS = 2048

_forward_chunks = cpu_kernel(mlp_kernels.forward_chunks)
_backward_chunks = cpu_kernel(mlp_kernels.backward_chunks)


def _padded(width: int) -> int:
    """Whole vector lanes; and no multiple of 256, whose rows would fight for the same cache sets."""
    width += -width % LANES
    return width if width % 256 else width + LANES


def _aligned_zeros(size: int) -> np.ndarray:
    return torch.zeros(size, dtype=torch.float32).numpy()  # torch aligns to cache lines


class Mlp:
    """The network's shape, and its passes. Parameters are passed in, as [runs, size].

    Layers are padded with units whose weights are zero. Those get zero gradient, so they stay zero.
    """

    def __init__(self, sizes: Sequence[int], activation: str, threads: Threads) -> None:
        self.sizes = list(sizes)
        self.activation, self._activation_layer = _ACTIVATIONS[activation]
        self.threads = threads
        self._workspaces: dict[int, tuple[np.ndarray, np.ndarray]] = {}
        self._widths = [_padded(size) for size in sizes]

        self.layers = np.zeros((len(sizes), 5), np.int64)
        self.layers[:, :3] = np.transpose([sizes, self._widths, np.cumsum([0, *self._widths[:-1]])])
        self.size = 0
        for layer, (rows, columns, biases) in enumerate(self._stored_shapes()):
            self.layers[layer, WEIGHTS] = self.size
            self.layers[layer, BIASES] = self.size + rows * columns
            self.size += rows * columns + biases + -biases % LANES
        # Where torch's parameters lie, in the order of `as_module().parameters()`.
        places = self._unpack(torch.arange(self.size)[None])
        self.columns = torch.cat([part.flatten() for layer in places for part in layer]).numpy()

    def _stored_shapes(self) -> list[tuple[int, int, int]]:
        """Each layer's (weight rows, weight columns, biases)."""
        widths = [self.sizes[0], *self._widths[1:-1]]
        hidden = [(rows, columns, columns) for rows, columns in pairwise(widths)]
        return [*hidden, (self.sizes[-1], self._widths[-2], self.sizes[-1])]

    def _unpack(self, parameters: Tensor) -> list[tuple[Tensor, Tensor]]:
        """Views of each layer's weights [runs, out, in] and biases [runs, out]."""
        views = []
        for layer, (rows, columns, _) in enumerate(self._stored_shapes()):
            fan_in, fan_out = self.sizes[layer : layer + 2]
            start, biases = self.layers[layer, WEIGHTS:].tolist()
            stored = parameters[:, start:biases].unflatten(1, (rows, columns))
            weights = stored if layer == len(self.sizes) - 2 else stored.mT
            views.append((weights[:, :fan_out, :fan_in], parameters[:, biases : biases + fan_out]))
        return views

    def initial(self, seed: int, output_scale: float = 1.0) -> np.ndarray:
        """Draw parameters as `torch.nn.Linear` does: uniform within 1/sqrt(fan in)."""
        rng = np.random.default_rng(seed)
        layers = [
            rng.uniform(-1, 1, (fan_in + 1) * fan_out) / np.sqrt(fan_in)
            for fan_in, fan_out in pairwise(self.sizes)
        ]
        layers[-1] *= output_scale
        return np.concatenate(layers)

    def scratch(self, rows: int) -> np.ndarray:
        return _aligned_zeros(rows * sum(self._widths))

    def workspace(self, thread: int) -> tuple[np.ndarray, np.ndarray]:
        """A thread's scratch for one block of steps, and its room for transposed weights."""
        if thread not in self._workspaces:
            block_rows = 32 if self.size < 8192 else 128
            self._workspaces[thread] = self.scratch(block_rows), _aligned_zeros(self.size)
        return self._workspaces[thread]

    def __call__(
        self, parameters: Tensor, inputs: Tensor, runs: Segments, known: Tensor | None = None
    ) -> Tensor:
        """[steps, inputs] to steps-last outputs, each run's steps through its own parameters.

        `known` gives the outputs if they were just computed, so that only the gradient costs time.
        """
        if parameters.is_cpu:
            return _CompiledMlp.apply(parameters, _Pass(self, parameters, inputs, runs), known)
        return self.plain(parameters, inputs, runs)

    def plain(self, parameters: Tensor, inputs: Tensor, runs: Segments) -> Tensor:
        """The same in plain torch: for the GPU, and what the kernels are tested against."""
        values = runs.pad(inputs)
        for layer, (weights, biases) in enumerate(self._unpack(parameters)):
            if layer:
                values = torch.relu(values) if self.activation == RELU else torch.tanh(values)
            values = torch.baddbmm(biases[:, None], values, weights.mT)
        return steps_last(runs.unpad(values))

    def as_module(self, compact_parameters: Tensor) -> nn.Module:
        """One run's network as ordinary torch layers."""
        with torch.random.fork_rng(devices=[]):
            layers = [
                layer
                for sizes in pairwise(self.sizes)
                for layer in (nn.Linear(*sizes), self._activation_layer())
            ]
        module = nn.Sequential(*layers[:-1])
        copy_into(module.parameters(), compact_parameters)
        return module


class _Pass:
    """One batch's trip through the kernels."""

    def __init__(self, mlp: Mlp, parameters: Tensor, inputs: Tensor, runs: Segments) -> None:
        self._mlp, self._inputs = mlp, np.ascontiguousarray(inputs.numpy())
        self._parameters = parameters.numpy(force=True)
        self._work = len(self._inputs) * mlp.size
        self._chunks = np.empty((len(runs), 3), np.int64)
        self._chunks.T[:] = np.arange(len(runs)), runs.bounds[:-1], runs.bounds[1:]
        if runs.longest > _CHUNK_STEPS:
            self._chunks = np.array([
                (run, start, min(start + _CHUNK_STEPS, stop))
                for run, first, stop in self._chunks.tolist()
                for start in range(first, max(stop, first + 1), _CHUNK_STEPS)
            ])  # fmt: skip

    def forward(self) -> Tensor:
        mlp = self._mlp
        outputs = np.empty((len(self._inputs), mlp.sizes[-1]), np.float32)

        def job(thread: int, first: int, stop: int) -> None:
            _forward_chunks(
                self._parameters, mlp.layers, mlp.activation, self._chunks[first:stop],
                self._inputs, mlp.workspace(thread)[0], outputs,
            )  # fmt: skip

        mlp.threads.share(job, len(self._chunks), self._work)
        return steps_last(torch.from_numpy(outputs))

    def backward(self, slopes: np.ndarray) -> Tensor:
        mlp, (runs, size) = self._mlp, self._parameters.shape
        gradients = torch.empty(len(self._chunks), size, dtype=torch.float32)
        rows = gradients.numpy()

        def job(thread: int, first: int, stop: int) -> None:
            _backward_chunks(
                self._parameters, mlp.layers, mlp.activation, self._chunks[first:stop],
                self._inputs, *mlp.workspace(thread), slopes, rows[first:stop],
            )  # fmt: skip

        mlp.threads.share(job, len(self._chunks), 3 * self._work)
        if len(self._chunks) == runs:
            return gradients
        owners = torch.from_numpy(self._chunks[:, 0])
        return gradients.new_zeros(runs, size).index_add_(0, owners, gradients)


class _CompiledMlp(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, parameters: Tensor, trip: _Pass, known: Tensor | None) -> Tensor:
        ctx.trip = trip
        return trip.forward() if known is None else known.detach()

    @staticmethod
    def backward(ctx: Any, slopes: Tensor) -> tuple[Tensor, None, None]:
        return ctx.trip.backward(np.ascontiguousarray(slopes.numpy())), None, None
