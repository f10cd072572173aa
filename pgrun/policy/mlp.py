"""The compiled multilayer perceptron: the CPU's fast network."""

from functools import partial
from itertools import pairwise
from typing import TYPE_CHECKING, Any

import numpy as np

from pgrun.kernels.each import ForEach, Layout, PerRun, PerStep, add_rows, each_run
from pgrun.kernels.replay import is_recording
from pgrun.kernels.simd import LANES, RELU, TANH, aligned_zeros
from pgrun.kernels.threads import WORTH_A_THREAD, Threads
from pgrun.policy.mlp_kernels import LAYER, Mlp, forward, jvp, vjp
from pgrun.policy.network import TABLE, Architecture, Linearised, Network

if TYPE_CHECKING:
    import torch

_STEP_OVERHEAD = 1000  # in multiply-adds
_FEWEST_STEPS_IN_A_PART, _MOST_PARTS = 128, 16
_MOST_KEPT = 2**23  # hidden values. Past that, fetching them costs more than computing them again


# `run` is whose parameters a part of the batch goes through.
@each_run
def _forward(
    mlp: Mlp, parameters: Any, run: PerRun, inputs: PerStep, kept: PerStep, outputs: PerStep
) -> None:
    forward(mlp, parameters[run], inputs, kept, outputs)


@each_run
def _vjp(
    mlp: Mlp,
    parameters: Any,
    run: PerRun,
    inputs: PerStep,
    kept: PerStep,
    slopes: PerStep,
    sums: PerRun,
) -> None:
    vjp(mlp, parameters[run], inputs, kept, slopes, sums)


@each_run
def _jvp(
    mlp: Mlp,
    parameters: Any,
    run: PerRun,
    inputs: PerStep,
    kept: PerStep,
    outputs: PerStep,
    direction: PerRun,
) -> None:
    jvp(mlp, parameters[run], inputs, kept, direction, outputs)


class CompiledMlp(Network):
    """Layers are padded with units whose weights are zero. Those get zero gradient, so they stay zero."""

    def __init__(
        self, architecture: Architecture, initial: np.ndarray, constants: int, threads: Threads
    ) -> None:
        self._architecture, self.threads = architecture, threads
        self._layers, columns = _lay_out(architecture.sizes, constants)
        super().__init__(initial, columns, architecture.sizes[-1], constants)
        self._is_table = architecture.activation == TABLE
        self.input_size = 1 if self._is_table else architecture.sizes[0]
        self.step_cost = _STEP_OVERHEAD + (0 if self._is_table else self.parameters.shape[1])
        self._part_steps = max(WORTH_A_THREAD // self.step_cost, _FEWEST_STEPS_IN_A_PART)
        self._runs = np.arange(len(initial))
        self._for_threads: dict[int, Mlp] = {}
        self._row_length = 0 if self._is_table else int(self._layers["width"].sum())
        self._kept = self._nothing_kept = aligned_zeros(0, self._row_length)

    def for_thread(self, thread: int = 0) -> Mlp:
        if thread not in self._for_threads:
            size = self.parameters.shape[1]
            block = 36 if size < 8192 else 120, self._row_length
            self._for_threads[thread] = Mlp(
                self._layers, self._is_table, RELU if self._architecture.activation == "relu" else TANH,
                aligned_zeros(*block), aligned_zeros(*block), aligned_zeros(size),
                np.eye(1, LANES + self._row_length, dtype=np.float32)[0],
            )  # fmt: skip
        return self._for_threads[thread]

    def room_to_keep(self, steps: int) -> np.ndarray:
        """For the hidden values of so many steps, until it is next asked for."""
        if steps * self._row_length > _MOST_KEPT:
            return self._nothing_kept
        if len(self._kept) < steps:
            self._kept = aligned_zeros(steps + steps // 2, self._row_length)
        return self._kept

    def forward(self, inputs: np.ndarray, layout: Layout) -> np.ndarray:
        return self._forward(inputs, layout, self._nothing_kept)

    def vjp(self, inputs: np.ndarray, layout: Layout, slopes: np.ndarray) -> np.ndarray:
        return self._vjp(inputs, layout, self._nothing_kept, slopes)

    def linearised(self, inputs: np.ndarray, layout: Layout) -> Linearised:
        at = inputs, layout, self.room_to_keep(len(inputs))
        return Linearised(self._forward(*at), partial(self._vjp, *at), partial(self._jvp, *at))

    def _forward(self, inputs: np.ndarray, layout: Layout, kept: np.ndarray) -> np.ndarray:
        outputs = np.empty((len(inputs), self.num_outputs), np.float32)
        if self.threads.count == 1 or self.is_one_part(len(inputs)):
            mlp = self.for_thread()
            return _forward(layout, mlp, self.parameters, self._runs, inputs, kept, outputs)
        self._share(_forward, self._parts(layout), (inputs, kept, outputs))
        return outputs

    def _vjp(
        self, inputs: np.ndarray, layout: Layout, kept: np.ndarray, slopes: np.ndarray
    ) -> np.ndarray:
        gradient = np.zeros(self.parameters.shape, np.float32)
        if self._is_one_job(layout, len(inputs)):
            mlp = self.for_thread()
            return _vjp(layout, mlp, self.parameters, self._runs, inputs, kept, slopes, gradient)
        parts = self._parts(layout)
        by_part = np.zeros((len(parts.lengths), len(gradient[0])), np.float32)
        self._share(_vjp, parts, (inputs, kept, slopes), by_part)
        return add_rows(Layout.of_runs(parts.counts), by_part, gradient)

    def _jvp(
        self, inputs: np.ndarray, layout: Layout, kept: np.ndarray, direction: np.ndarray
    ) -> np.ndarray:
        outputs, parts = np.empty((len(inputs), self.num_outputs), np.float32), self._parts(layout)
        self._share(_jvp, parts, (inputs, kept, outputs), direction[parts.runs])
        return outputs

    def is_one_part(self, steps: int) -> bool:
        """Whether a run's steps are too few to split."""
        return steps < 2 * self._part_steps

    def _is_one_job(self, layout: Layout, steps: int) -> bool:
        """Whether there is nothing to split or share, which is far quicker to see than to work out."""
        assert self.is_one_part(steps) or not is_recording(), "a replay would keep these lengths"
        if not self.is_one_part(steps) and self.threads.count == 1:
            steps = layout.lengths.max() * layout.counts.max()  # no run has more
        return self.is_one_part(steps)

    def _parts(self, layout: Layout) -> Layout:
        """Each run's steps in 1, 2, 4, … even parts, whatever the threads, so that sums repeat."""
        steps = layout.steps
        counts = 2 ** np.log2(np.clip(steps // self._part_steps, 1, _MOST_PARTS)).astype(np.int64)
        lengths = np.repeat(steps // counts, counts)
        lengths[counts.cumsum() - 1] += steps % counts
        return Layout(lengths, counts)

    def _share(
        self, run: ForEach, parts: Layout, by_step: tuple[np.ndarray, ...], *by_part: np.ndarray
    ) -> None:
        owners, bounds = parts.runs, [0, *parts.lengths.cumsum().tolist()]

        def job(thread: int, first: int, stop: int) -> None:
            own, steps = slice(first, stop), slice(bounds[first], bounds[stop])
            run(
                Layout.of_runs(parts.lengths[own]), self.for_thread(thread), self.parameters,
                owners[own], *(rows[steps] for rows in by_step), *(rows[own] for rows in by_part),
            )  # fmt: skip

        self.threads.share(job, len(owners), bounds[-1] * self.step_cost)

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
