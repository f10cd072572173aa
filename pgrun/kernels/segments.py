"""Consecutive stretches of a flat array: the steps of each episode, or of each run.

Episodes differ in length, so a batch is stored end to end, without padding. On the CPU each segment
is summed in order and on its own, so a run's numbers never depend on which runs are beside it.
"""

from collections.abc import Sequence
from functools import cached_property

import numpy as np
import torch
from torch import Tensor

from pgrun.kernels import segment_kernels as kernels


class Segments:
    def __init__(self, lengths: np.ndarray, device: torch.device) -> None:
        self.lengths = lengths
        self.device = device
        self.bounds = np.zeros(len(lengths) + 1, np.int64)
        np.add.accumulate(lengths, out=self.bounds[1:])

    def __len__(self) -> int:
        return len(self.lengths)

    @property
    def longest(self) -> int:
        return int(self.lengths[self.lengths.argmax()])

    @cached_property
    def index(self) -> Tensor:
        """For each element, the segment that it is in."""
        return torch.repeat_interleave(self._device_lengths, output_size=int(self.bounds[-1]))

    @cached_property
    def position(self) -> Tensor:
        """For each element, its place in its segment."""
        return torch.arange(len(self.index), device=self.device) - self.spread(self.first)

    @cached_property
    def first(self) -> Tensor:
        return torch.as_tensor(self.bounds[:-1], device=self.device)

    @cached_property
    def last(self) -> Tensor:
        return torch.as_tensor(self.bounds[1:] - 1, device=self.device)

    @cached_property
    def _device_lengths(self) -> Tensor:
        return torch.as_tensor(self.lengths, device=self.device)

    def spread(self, per_segment: Tensor) -> Tensor:
        """Give each element its segment's value: [segments, ...] to [elements, ...]."""
        return per_segment.index_select(0, self.index)

    def spread_from_host(self, per_segment: np.ndarray) -> Tensor:
        """The same for a NumPy vector, in float32."""
        values = per_segment.astype(np.float32)
        if self.device.type == "cpu":
            return torch.from_numpy(values.repeat(self.lengths))
        return self.spread(torch.as_tensor(values, device=self.device))

    def mean_and_variance(self, table: Tensor) -> Tensor:
        """[elements, columns] to [2, segments, columns], in float64. An empty segment gives 0."""
        if not table.is_cpu:
            return self.plain_mean_and_variance(table)
        out = np.zeros((2, len(self), table.shape[1]))
        kernels.means_and_variances(np.ascontiguousarray(table.numpy()), self.bounds, out)
        return torch.from_numpy(out)

    def plain_mean_and_variance(self, table: Tensor) -> Tensor:
        mean = self._plain_mean(table)
        return torch.stack([mean, self._plain_mean((table - self.spread(mean)).square())])

    def _plain_mean(self, table: Tensor) -> Tensor:
        sums = torch.segment_reduce(
            table.double(), "sum", lengths=self._device_lengths, unsafe=True
        )
        return sums / self._device_lengths.clamp(min=1)[:, None]

    def moments(self, columns: Sequence[Tensor]) -> np.ndarray:
        """[2, columns, segments]: the mean and the mean square of float32 [elements] columns."""
        if not columns[0].is_cpu:
            return self.plain_moments(columns)
        out = np.empty((2, len(columns), len(self)))
        kernels.moments(tuple(column.numpy() for column in columns), self.bounds, out)
        return out

    def plain_moments(self, columns: Sequence[Tensor]) -> np.ndarray:
        table = torch.stack(list(columns), dim=1).double()
        means = self._plain_mean(torch.cat([table, table.square()], dim=1))
        return means.T.reshape(2, len(columns), len(self)).cpu().numpy()

    def discounted_sum(self, values: Tensor, discounts: np.ndarray) -> Tensor:
        """y[t] = values[t] + discount * y[t + 1] within each segment, with a discount for each."""
        if values.is_cpu:
            sums = np.empty(values.shape, np.float32)
            kernels.discounted_sums(values.numpy(), self.bounds, discounts, sums)
            return torch.from_numpy(sums)
        return self.plain_discounted_sum(values, discounts)

    def plain_discounted_sum(self, values: Tensor, discounts: np.ndarray) -> Tensor:
        """The same by doubling: after pass k, each sum looks 2^k steps ahead."""
        sums, carried = values.double(), self.spread(torch.as_tensor(discounts, device=self.device))
        carried[self.last] = 0
        for doubling in range((self.longest - 1).bit_length()):
            reach = -(2**doubling)
            # `where`, since 0 times a failed run's NaN would cross into the run before it.
            sums = sums + torch.where(carried != 0, carried * sums.roll(reach), 0)
            carried = carried * carried.roll(reach)
        return sums.float()

    def gram(self, table: Tensor) -> Tensor:
        """[rows, elements] to [segments, rows, rows]: each segment's X Xᵀ, in float64."""
        if table.is_cpu:
            products = np.zeros((len(self), len(table), len(table)))
            kernels.grams(table.numpy(), self.bounds, products)
            return torch.from_numpy(products)
        return self.plain_gram(table)

    def plain_gram(self, table: Tensor) -> Tensor:
        padded = self.pad(table.T).double()
        return padded.mT @ padded

    def weighted_rows(self, table: Tensor, weights: Tensor) -> Tensor:
        """[rows, elements] to [elements]: the rows' sum, under each segment's [rows] weights."""
        if table.is_cpu:
            sums = np.zeros(table.shape[1], np.float32)
            kernels.weighted_rows(table.numpy(), self.bounds, weights.numpy(), sums)
            return torch.from_numpy(sums)
        return self.plain_weighted_rows(table, weights)

    def plain_weighted_rows(self, table: Tensor, weights: Tensor) -> Tensor:
        return (table.T * self.spread(weights)).sum(1)

    def pad(self, values: Tensor) -> Tensor:
        """[elements, width] to [segments, longest, width], filled out with zeros."""
        padded = values.new_zeros(len(self), self.longest, values.shape[1])
        return padded.index_put_((self.index, self.position), values)

    def unpad(self, padded: Tensor) -> Tensor:
        return padded[self.index, self.position]
