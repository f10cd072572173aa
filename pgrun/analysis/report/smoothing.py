"""Means over a window of episodes or updates."""

from typing import NamedTuple

import numpy as np

from pgrun.config.schema import RECENT_EPISODES


class Window(NamedTuple):
    size: int = RECENT_EPISODES
    unit: str = "episodes"

    def __str__(self) -> str:
        return f"{self.size:,} {self.unit}" if self.size > 1 else self.unit.removesuffix("s")


def _running_sum(values: np.ndarray) -> np.ndarray:
    return np.concatenate([[0], values.cumsum()])


def means_between(values: np.ndarray, first: np.ndarray, last: np.ndarray) -> np.ndarray:
    """The mean of each `values[first:last]`, or NaN where that is empty."""
    sums = _running_sum(values)
    return (sums[last] - sums[first]) / np.where(last > first, last - first, np.nan)


def centred_means(times: np.ndarray, values: np.ndarray, size: int, at: np.ndarray) -> np.ndarray:
    """A moving mean around each of `at`, which keeps a straight line straight.

    `times` holds each value's episode or update number, in order, and `at` some of them.
    Near either end the window is cut short, and a plain mean would bend towards the middle. So each
    value is read off the least-squares line through its window, which in a whole one is the mean.
    """
    starts, ends = (
        [times.searchsorted(at + offset, side) for side in ("left", "right")]
        for offset in (-size / 2, size / 2)
    )

    def total(terms: np.ndarray) -> np.ndarray:
        """Over each window, doubled. A value right on the edge counts half."""
        sums = _running_sum(terms)
        return sums[ends[0]] + sums[ends[1]] - sums[starts[0]] - sums[starts[1]]

    count, time_sum = ends[0] + ends[1] - starts[0] - starts[1], total(times)
    mean = total(values) / count
    # Measured from `at` while they are whole numbers, which keeps them exact in a long run.
    offset = (time_sum - count * at) / count
    variance = (total(times**2) - 2 * at * time_sum + count * at**2) / count - offset**2
    covariance = total(times * values) / count - (at + offset) * mean
    slope = covariance / np.where(variance > 0, variance, np.inf)
    return (mean - slope * offset).clip(values.min(), values.max())
