"""The compiled multilayer perceptron: the CPU's fast network."""

from itertools import pairwise
from typing import TYPE_CHECKING, Any

import numpy as np

from pgrun.kernels.each import ForEach, Layout, PerRun, PerStep, add_rows, each_run
from pgrun.kernels.matmul import RELU, TANH
from pgrun.kernels.simd import LANES, aligned_zeros
from pgrun.kernels.threads import WORTH_A_THREAD, Threads
from pgrun.policy.mlp_kernels import LAYER, Mlp, forward, jvp, vjp
from pgrun.policy.network import TABLE, Architecture, Network

if TYPE_CHECKING:
    import torch

_STEP_OVERHEAD = 1000  # in multiply-adds
_FEWEST_STEPS_IN_A_PART, _MOST_PARTS = 128, 16


# `run` is whose parameters a part of the batch goes through.
@each_run
def _forward(mlp: Mlp, parameters: Any, run: PerRun, inputs: PerStep, outputs: PerStep) -> None:
    forward(mlp, parameters[run], inputs, outputs)


@each_run
def _vjp(
    mlp: Mlp, parameters: Any, run: PerRun, inputs: PerStep, slopes: PerStep, sums: PerRun
) -> None:
    vjp(mlp, parameters[run], inputs, slopes, sums)


@each_run
def _jvp(
    mlp: Mlp, parameters: Any, run: PerRun, inputs: PerStep, outputs: PerStep, direction: PerRun
) -> None:
    jvp(mlp, parameters[run], inputs, direction, outputs)


class CompiledMlp(Network):
    """Layers are padded with units whose weights are zero. Those get zero gradient, so they stay zero."""

    def __init__(
        self, architecture: Architecture, initial: np.ndarray, constants: int, threads: Threads
    ) -> None:
        self._architecture, self.threads = architecture, threads
        self._layers, columns = _lay_out(architecture.sizes, constants)
        super().__init__(initial, columns, architecture.sizes[-1], constants)
        self._is_table = architecture.activation == TABLE
        self.step_cost = _STEP_OVERHEAD + (0 if self._is_table else self.parameters.shape[1])
        self._part_steps = max(WORTH_A_THREAD // self.step_cost, _FEWEST_STEPS_IN_A_PART)
        self._runs = np.arange(len(initial))
        self._for_threads: dict[int, Mlp] = {}

    def for_thread(self, thread: int = 0) -> Mlp:
        if thread not in self._for_threads:
            size, row_length = self.parameters.shape[1], int(self._layers["width"].sum())
            block = 0 if self._is_table else 32 if size < 8192 else 128
            self._for_threads[thread] = Mlp(
                self._layers, self._is_table, RELU if self._architecture.activation == "relu" else TANH,
                aligned_zeros(block * row_length), aligned_zeros(block * row_length),
                row_length, block, aligned_zeros(size), np.array([0] * LANES + [1], np.float32),
            )  # fmt: skip
        return self._for_threads[thread]

    def forward(self, inputs: np.ndarray, layout: Layout) -> np.ndarray:
        outputs = np.empty((len(inputs), self.num_outputs), np.float32)
        if self._is_one_job(layout, len(inputs)):
            return _forward(layout, self.for_thread(), self.parameters, self._runs, inputs, outputs)
        self._share(_forward, self._parts(layout), inputs, outputs)
        return outputs

    def vjp(self, inputs: np.ndarray, layout: Layout, slopes: np.ndarray) -> np.ndarray:
        gradient = np.zeros(self.parameters.shape, np.float32)
        if self._is_one_job(layout, len(inputs)):
            return _vjp(
                layout, self.for_thread(), self.parameters, self._runs, inputs, slopes, gradient
            )
        parts = self._parts(layout)
        by_part = np.zeros((len(parts.lengths), len(gradient[0])), np.float32)
        self._share(_vjp, parts, inputs, slopes, by_part)
        return add_rows(Layout.of_runs(parts.counts), by_part, gradient)

    def jvp(self, inputs: np.ndarray, layout: Layout, direction: np.ndarray) -> np.ndarray:
        outputs, parts = np.empty((len(inputs), self.num_outputs), np.float32), self._parts(layout)
        self._share(_jvp, parts, inputs, outputs, direction[parts.runs])
        return outputs

    def _is_one_job(self, layout: Layout, steps: int) -> bool:
        """Whether there is nothing to split or share, which is far quicker to see than to work out."""
        if steps >= 2 * self._part_steps and self.threads.count == 1:
            steps = layout.lengths.max() * layout.counts.max()  # no run has more
        return steps < 2 * self._part_steps

    def _parts(self, layout: Layout) -> Layout:
        """Each run's steps in 1, 2, 4, … even parts, whatever the threads, so that sums repeat."""
        steps = layout.steps
        counts = 2 ** np.log2(np.clip(steps // self._part_steps, 1, _MOST_PARTS)).astype(np.int64)
        lengths = np.repeat(steps // counts, counts)
        lengths[counts.cumsum() - 1] += steps % counts
        return Layout(lengths, counts)

    def _share(
        self,
        run: ForEach,
        parts: Layout,
        inputs: np.ndarray,
        table: np.ndarray,
        *by_part: np.ndarray,
    ) -> None:
        """`table` has a row for each step, and `by_part` for each part."""
        owners, bounds = parts.runs, [0, *parts.lengths.cumsum().tolist()]

        def job(thread: int, first: int, stop: int) -> None:
            own, steps = slice(first, stop), slice(bounds[first], bounds[stop])
            run(
                Layout.of_runs(parts.lengths[own]), self.for_thread(thread), self.parameters,
                owners[own], inputs[steps], table[steps], *(rows[own] for rows in by_part),
            )  # fmt: skip

        self.threads.share(job, len(owners), len(inputs) * self.step_cost)

    def module(self, run: int) -> "torch.nn.Module":
        from pgrun.policy.torch_network import as_layers

        return as_layers(self._architecture, self.parameters[run, self.columns])


def _padded(width: int) -> int:
    """Whole vector lanes; and no multiple of 256, whose rows would fight for the same cache sets."""
    width += -width % LANES
    return width if width % 256 else width + LANES


def _lay_out(sizes: list[int], constants: int) -> tuple[np.ndarray, np.ndarray]:
    """The table of layers, and where torch's parameters lie among ours."""
    layers = np.zeros(len(sizes), LAYER)
    widths = [_padded(size) for size in (*sizes[:-1], sizes[-1] + constants)]
    layers["inputs"] = sizes
    layers["width"] = widths
    layers["column"] = np.cumsum([0, *widths[:-1]])
    columns, start = [], 0
    for index, (fan_in, fan_out) in enumerate(pairwise(sizes)):
        unit, source = np.ogrid[:fan_out, :fan_in]
        is_last = index == len(sizes) - 2
        if is_last:
            places, stored = unit * widths[index] + source, fan_out * widths[index]
        else:
            rows = widths[index] if index else fan_in  # padded if it will be transposed
            places, stored = source * widths[index + 1] + unit, rows * widths[index + 1]
        layers["weights"][index], layers["biases"][index] = start, start + stored
        columns += [
            start + places.ravel(),
            start + stored + np.arange(fan_out + constants * is_last),
        ]
        start += stored + widths[index + 1]
    return layers, np.concatenate(columns)
