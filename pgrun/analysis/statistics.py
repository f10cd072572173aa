"""Statistics for a handful of noisy seeds (after Agarwal et al., 2021).

These are a few lines of NumPy, because importing scipy.stats would add a second to every sweep.
"""

from collections.abc import Callable

import numpy as np

# With fewer values than this, a bootstrap interval is far too narrow to show.
FEWEST_FOR_INTERVAL = 5
_RESAMPLED_AT_ONCE = 2**22

Statistic = Callable[[np.ndarray], np.ndarray]


def interquartile_mean(values: np.ndarray) -> np.ndarray:
    """The mean of the middle half, along the last axis."""
    cut = values.shape[-1] // 4
    return np.sort(values)[..., cut : values.shape[-1] - cut].mean(-1)


def mean(values: np.ndarray) -> np.ndarray:
    return values.mean(-1)


def median(values: np.ndarray) -> np.ndarray:
    return np.median(values, axis=-1)


STATISTICS: dict[str, Statistic] = {"iqm": interquartile_mean, "mean": mean, "median": median}
STATISTIC_NAMES = {"iqm": "interquartile mean", "mean": "mean", "median": "median"}


def bootstrap(
    values: np.ndarray, statistic: Statistic, resamples: int = 2000, seed: int = 0
) -> np.ndarray:
    """[..., count] to [..., resamples]: the statistic of the last axis, redrawn with replacement."""
    rng, count = np.random.default_rng(seed), values.shape[-1]
    at_once = max(_RESAMPLED_AT_ONCE // values.size, 1)
    sizes = [min(at_once, resamples - done) for done in range(0, resamples, at_once)]
    parts = [statistic(values.take(rng.integers(count, size=(size, count)), -1)) for size in sizes]
    return np.concatenate(parts, axis=-1)


def interval(values: np.ndarray, statistic: Statistic, resamples: int = 2000) -> np.ndarray:
    """[..., count] to [2, ...]: the 95% percentile bootstrap interval, or NaN from too few values."""
    if values.shape[-1] < FEWEST_FOR_INTERVAL:
        return np.full((2, *values.shape[:-1]), np.nan)
    return np.quantile(bootstrap(values, statistic, resamples), [0.025, 0.975], axis=-1)


def chance_of_beating(first: np.ndarray, second: np.ndarray) -> float:
    """The probability that a value of `first` exceeds a value of `second`. A tie counts half."""
    ordered = np.sort(second)
    beaten = ordered.searchsorted(first, "left") + ordered.searchsorted(first, "right")
    return float(beaten.mean() / (2 * len(second)))
