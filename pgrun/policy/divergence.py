"""How far the action distribution moves with the network's outputs: the KL and its curvature."""

import math

import numpy as np

from pgrun.kernels.each import Layout, PerRun, PerStep, each_run
from pgrun.kernels.link import inlined
from pgrun.policy.distribution import masked_logit


@inlined
def _log_total(outputs: np.ndarray, allowed: np.ndarray, first: int, stop: int) -> float:
    """log Σ exp z, so that log π[k] = z[k] minus this."""
    top, total = -math.inf, 0.0
    for k in range(first, stop):
        top = max(top, masked_logit(outputs, allowed, k))
    for k in range(first, stop):
        total += math.exp(masked_logit(outputs, allowed, k) - top)
    return top + math.log(total)


@each_run
def _kl(
    options: np.ndarray, allowed: PerStep, before: PerStep, after: PerStep, mean: PerRun
) -> None:
    """Discrete: Σ π (log π − log π′).   Continuous: log(σ′/σ) + (σ² + (μ − μ′)²) / 2σ′² − ½."""
    total = 0.0
    for step in range(len(before)):
        old, new, mask, first = before[step], after[step], allowed[step], 0
        for count in options:
            stop = first + count
            old_total = _log_total(old, mask, first, stop)
            new_total = _log_total(new, mask, first, stop)
            for k in range(first, stop):
                log_p = masked_logit(old, mask, k) - old_total
                total += math.exp(log_p) * (log_p - (masked_logit(new, mask, k) - new_total))
            first = stop
        continuous = (len(old) - first) // 2
        for k in range(first, first + continuous):
            growth = np.float64(new[k + continuous]) - old[k + continuous]
            shift = (np.float64(old[k]) - new[k]) * math.exp(-new[k + continuous])
            total += growth + 0.5 * (math.expm1(-2 * growth) + shift * shift)
    mean[0] = total / len(before)


def mean_kl(
    layout: Layout, options: np.ndarray, allowed: np.ndarray, before: np.ndarray, after: np.ndarray
) -> np.ndarray:
    """[runs]: KL(before ‖ after), averaged over each run's steps."""
    return _kl(layout, options, allowed, before, after, np.zeros((len(layout.counts), 1)))[:, 0]


@each_run
def times_curvature(
    options: np.ndarray, allowed: PerStep, outputs: PerStep, changes: PerStep
) -> None:
    """Multiply changes d of the outputs by the mean KL's second derivative there, in place.

    Discrete: π (d − π·d).   Continuous: d/σ² for its mean, and 2d for its log σ.
    """
    share = 1 / len(outputs)
    for step in range(len(outputs)):
        z, d, mask, first = outputs[step], changes[step], allowed[step], 0
        for count in options:
            stop, expected = first + count, 0.0
            log_total = _log_total(z, mask, first, stop)
            for k in range(first, stop):
                expected += math.exp(masked_logit(z, mask, k) - log_total) * d[k]
            for k in range(first, stop):
                d[k] = share * math.exp(masked_logit(z, mask, k) - log_total) * (d[k] - expected)
            first = stop
        continuous = (len(z) - first) // 2
        for k in range(first, first + continuous):
            d[k] *= share * math.exp(-2 * z[k + continuous])
            d[k + continuous] *= share * 2
