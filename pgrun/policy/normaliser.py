"""Running mean and spread for each run, used to standardise observations and the critic's targets."""

import math

import numpy as np

from pgrun.kernels.each import Layout, PerRun, PerStep, each_run
from pgrun.kernels.link import inlined
from pgrun.state import State

# Standardised observations are clipped to this many deviations.
CLIP = 10.0
# The rows of the moments. The last is the count up to which the value never varied.
COUNT, MEAN, VARIANCE, CONSTANT_FOR = range(4)
_BLOCK, _MOST_PICTURES = 256, 512


@inlined
def standardise(values: PerStep, shift: PerRun, scale: PerRun, result: PerStep) -> None:
    for row in range(len(values)):
        for column in range(len(shift)):
            value = (values[row, column] - shift[column]) * scale[column]
            result[row, column] = CLIP if value > CLIP else -CLIP if value < -CLIP else value


_standardise = each_run(standardise)


@each_run
def _merge(values: PerStep, moments: PerRun, shift: PerRun, scale: PerRun) -> None:
    """Chan, Golub and LeVeque's pairwise formula, for blocks of rows that stay in cache."""
    for start in range(0, len(values), _BLOCK):
        block = values[start : start + _BLOCK]
        for column in range(len(shift)):
            mean, variance = mean_and_variance(block[:, column])
            moments[COUNT, column] += len(block)
            share, gap = len(block) / moments[COUNT, column], mean - moments[MEAN, column]
            spread = moments[VARIANCE, column] + share * gap * gap
            moments[VARIANCE, column] = (1 - share) * spread + share * variance
            moments[MEAN, column] += share * gap
    for column in range(len(shift)):
        count, mean = moments[COUNT, column], moments[MEAN, column]
        deviation = math.sqrt(moments[VARIANCE, column])
        if deviation <= 1e-7 * abs(mean) + 1e-30:  # a constant, but for rounding
            moments[CONSTANT_FOR, column] = count
        # No weight has learned what to make of a constant, and its first change gives it a tiny
        # variance. So it is taken at its own size, and magnified only as data in which it varies add up.
        constant_share = moments[CONSTANT_FOR, column] / count if count else 1.0
        floor = max(abs(mean), 1.0) * constant_share**8
        shift[column], scale[column] = mean, 1 / max(deviation, floor)


@inlined
def mean_and_variance(values: np.ndarray) -> tuple[float, float]:
    """Measured from the first value, so that a constant has a variance of exactly 0."""
    origin, total, squares = np.float64(values[0]), 0.0, 0.0
    for value in values:
        total += value - origin
        squares += (value - origin) * (value - origin)
    offset = total / len(values)
    return float(origin + offset), max(squares / len(values) - offset * offset, 0.0)


class Normaliser:
    """`shift` and `scale` are [runs, size], and change in place. A size of 0 leaves values alone.

    `channels` numbers each column's channel. Then a channel's pixels share their shift and scale.
    """

    def __init__(self, runs: int, size: int, channels: np.ndarray | None = None) -> None:
        self.size, self.moments, self._channels = size, np.zeros((runs, 4, size)), channels
        self.shift = np.zeros((runs, size), np.float32)
        self.scale = np.ones((runs, size), np.float32)

    def __call__(self, values: np.ndarray, layout: Layout) -> np.ndarray:
        if not self.size:
            return values
        return _standardise(layout, values, self.shift, self.scale, np.empty_like(values))

    def update(self, values: np.ndarray, layout: Layout) -> None:
        """Values that are not float32 are one run's."""
        if not self.size:
            return
        if self._channels is not None and len(values):
            # A few hundred pictures tell a channel's moments well enough.
            values = np.ascontiguousarray(values[:: -(-len(values) // _MOST_PICTURES)])
            layout = Layout.of_steps(len(values))
        if values.dtype == np.float32:
            _merge(layout, values, self.moments, self.shift, self.scale)
        else:
            for start in range(0, len(values), _BLOCK):
                block = values[start : start + _BLOCK].astype(np.float32)
                _merge(Layout.of_steps(len(block)), block, self.moments, self.shift, self.scale)
        if self._channels is not None:
            self._share_within_channels(self._channels)

    def forget(self, shares: np.ndarray) -> None:
        """Give the values so far only this share of their weight, for each run."""
        self.moments[:, [COUNT, CONSTANT_FOR]] *= shares[:, None, None]

    def _share_within_channels(self, channels: np.ndarray) -> None:
        def over_channel(values: np.ndarray) -> np.ndarray:
            return (np.bincount(channels, values) / np.bincount(channels))[channels]

        (moments,), shared = self.moments, self.moments.copy()
        shared[0, MEAN] = mean = over_channel(moments[MEAN])
        shared[0, VARIANCE] = over_channel(moments[VARIANCE] + (moments[MEAN] - mean) ** 2)
        shared[0, CONSTANT_FOR] *= over_channel(moments[CONSTANT_FOR] == 0) == 0
        shared[0, CONSTANT_FOR] = over_channel(shared[0, CONSTANT_FOR])
        _merge(Layout.no_steps(1), self.shift[:0], shared, self.shift, self.scale)

    def state(self) -> State:
        return {"moments": self.moments} if self.size else {}

    def load_state(self, state: State) -> None:
        if self.size:
            self.moments[:] = state["moments"]
            self.update(np.empty((0, self.size), np.float32), Layout.no_steps(len(self.moments)))
