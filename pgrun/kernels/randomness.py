"""Random streams derived from (seed, purpose, index), never from global state.

A stream is an array holding one uint64, advanced by SplitMix64. The functions run as Python
and in kernels alike.
"""

import math

import numpy as np

# Purposes. An episode's environment takes the even number and its action noise the next odd one.
TRAINING, EVALUATION, TESTING, ANALYSIS = 0, 2, 4, 6
POLICY_WEIGHTS, CRITIC_WEIGHTS, USER_SETUP, USER_CALLS = 8, 9, 10, 11
REPLAY, ENV_SETUP, SHUFFLING = 12, 14, 15

_GOLDEN_GAMMA = np.uint64(0x9E3779B97F4A7C15)


def _mix(bits: np.uint64) -> np.uint64:
    bits = (bits ^ (bits >> np.uint64(30))) * np.uint64(0xBF58476D1CE4E5B9)
    bits = (bits ^ (bits >> np.uint64(27))) * np.uint64(0x94D049BB133111EB)
    return bits ^ (bits >> np.uint64(31))


def stream_key(seed: int, purpose: int, index: int) -> np.uint64:
    """Each part is mixed in on its own, so (seed + 1, index) is unrelated to (seed, index + 1)."""
    key = _mix(np.uint64(seed) + _GOLDEN_GAMMA)
    key = _mix(key + np.uint64(purpose) + _GOLDEN_GAMMA)
    return _mix(key + np.uint64(index) + _GOLDEN_GAMMA)


def derived_seed(seed: int, purpose: int, index: int = 0) -> int:
    """The same key as a Python int, which NumPy, torch and Gymnasium take as a seed."""
    with np.errstate(over="ignore"):
        return int(stream_key(seed, purpose, index))


def uniform(rng: np.ndarray, low: float, high: float) -> float:
    """A float from [low, high)."""
    rng[0] += _GOLDEN_GAMMA
    return low + (high - low) * (float(_mix(rng[0]) >> np.uint64(11)) * 2.0**-53)


def integer(rng: np.ndarray, count: int) -> int:
    """One of 0, 1, …, count - 1."""
    return int(uniform(rng, 0.0, 1.0) * count)


def normal(rng: np.ndarray) -> float:
    """A standard normal draw (Box-Muller)."""
    radius = math.sqrt(-2.0 * math.log(1.0 - uniform(rng, 0.0, 1.0)))
    return radius * math.cos(uniform(rng, 0.0, 2.0 * math.pi))


def exponential(rng: np.ndarray, mean: float) -> float:
    """The wait for an event that comes, on average, once in `mean`."""
    return -mean * math.log(1.0 - uniform(rng, 0.0, 1.0))


def poisson(rng: np.ndarray, mean: float) -> int:
    """A count of events. One uniform draw is spent on the likeliest count, then on its neighbours."""
    if not 0 <= mean <= 1e9:
        raise ValueError("poisson needs a mean from 0 to 1e9")
    low = high = int(mean)
    p_low = p_high = math.exp(low * math.log(max(mean, 1)) - mean - math.lgamma(low + 1.0))
    left = uniform(rng, 0.0, 1.0) - p_low
    while left >= 0:
        high, p_high = high + 1, p_high * mean / (high + 1)
        if (left := left - p_high) < 0:
            return high
        if low:
            low, p_low = low - 1, p_low * low / mean
            left -= p_low
        if p_high < 1e-30:  # all that is left is rounding
            return int(mean)
    return low
