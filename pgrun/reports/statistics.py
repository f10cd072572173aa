"""Statistics for a handful of noisy seeds (after Agarwal et al., 2021).

These are a few lines of NumPy, because importing scipy.stats would add a second to every sweep.
"""

from collections.abc import Iterator
from typing import NamedTuple

import numpy as np

# With fewer values than this, a bootstrap interval is far too narrow to show.
FEWEST_FOR_INTERVAL = 5
CLEAR_LEAD = 0.975
_RESAMPLED_AT_ONCE = 2**20


class Statistic(NamedTuple):
    """The mean along the last axis, without the lowest and the highest `trim` of the values."""

    name: str
    trim: float

    def dropped(self, count: int) -> int:
        """At each end."""
        return min(int(count * self.trim), (count - 1) // 2)

    def __call__(self, values: np.ndarray) -> np.ndarray:
        count = values.shape[-1]
        return np.sort(values)[..., self.dropped(count) : count - self.dropped(count)].mean(-1)


STATISTICS = {
    "iqm": Statistic("interquartile mean", 0.25),
    "mean": Statistic("mean", 0),
    "median": Statistic("median", 0.5),
}


def resampled_counts(count: int, resamples: int, seed: int = 0) -> Iterator[np.ndarray]:
    """Blocks of [resamples, count]: how often each value comes up in `count` draws with replacement."""
    rng, at_once = np.random.default_rng(seed), max(_RESAMPLED_AT_ONCE // count, 1)
    for done in range(0, resamples, at_once):
        rows = min(at_once, resamples - done)
        picks = rng.integers(count, size=(rows, count)) + count * np.arange(rows)[:, None]
        yield np.bincount(picks.ravel(), minlength=picks.size).reshape(picks.shape)


def bootstrap(
    values: np.ndarray, statistic: Statistic, resamples: int = 2000, seed: int = 0
) -> np.ndarray:
    """[..., count] to [..., resamples]: the statistic of the last axis, redrawn with replacement.

    Once the values are sorted, a resample's trimmed mean is a weighted sum of them. The weights are
    the same at every point of a curve, so a whole band is one matrix product. All must be finite.
    """
    ordered, count = np.sort(values), values.shape[-1]
    dropped = statistic.dropped(count)
    middle = ordered[..., count // 2, None]  # measuring from here keeps ties exact
    sums = []
    for counts in resampled_counts(count, resamples, seed):
        # Draws are in sorted order too, so trimming them clips their running count.
        weights = np.diff(counts.cumsum(1).clip(dropped, count - dropped), prepend=dropped)
        sums.append((ordered - middle) @ weights.T.astype(float))
    draws = middle + np.concatenate(sums, axis=-1) / (count - 2 * dropped)
    estimate = statistic(values)[..., None]
    return estimate + (draws - estimate) * _widening(count)


def _widening(count: int) -> float:
    """Resamples of a few values spread too little: 95% of them would cover only 85% at five.

    This makes their interval as wide as Student's: √(n/(n−1)) t / 1.96, with a series for t.
    """
    freedom = max(count - 1, 1)
    return (count / freedom) ** 0.5 * (1 + 1.21 / freedom + 1.82 / freedom**2)


def percentile_interval(draws: np.ndarray) -> np.ndarray:
    """[..., resamples] to [2, ...]: the middle 95%."""
    return np.quantile(draws, [0.025, 0.975], axis=-1)


def interval(values: np.ndarray, statistic: Statistic, resamples: int = 2000) -> np.ndarray:
    """[..., count] to [2, ...]: the 95% bootstrap interval, or NaN from too few values."""
    if values.shape[-1] < FEWEST_FOR_INTERVAL:
        return np.full((2, *values.shape[:-1]), np.nan)
    return percentile_interval(bootstrap(values, statistic, resamples))


def chance_of_beating(first: np.ndarray, second: np.ndarray) -> float:
    """The probability that a value of `first` exceeds a value of `second`. A tie counts half."""
    ordered = np.sort(second)
    beaten = ordered.searchsorted(first, "left") + ordered.searchsorted(first, "right")
    return float(beaten.mean() / (2 * len(second)))


def chance_of_leading(first: np.ndarray, second: np.ndarray, statistic: Statistic) -> float:
    """The share of resamples in which the first values' statistic is ahead of the second's."""
    return chance_of_beating(bootstrap(first, statistic), bootstrap(second, statistic, seed=1))
