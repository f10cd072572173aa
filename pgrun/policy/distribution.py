"""The action distribution at one step: a softmax for each discrete part, and a Gaussian for each
continuous dimension. Also how far it moves with the outputs: the KL, and its curvature.

`outputs` holds the network's logits, means and log standard deviations. `allowed` has a flag for
each logit, or is empty if there is no mask.
"""

import math
from typing import NamedTuple

import numpy as np

from pgrun.kernels.each import Layout, PerRun, PerStep, each_run
from pgrun.kernels.link import inlined
from pgrun.kernels.randomness import normal, uniform

# A forbidden option's logit: finite, so that its probability of 0 times its log is 0 and not NaN.
FORBIDDEN = np.float32(-1e30)
HALF_LOG_TWO_PI = 0.5 * math.log(2 * math.pi)


class Sampler(NamedTuple):
    options: np.ndarray  # as in `Actions`
    mapping: np.ndarray
    greedy: bool


@inlined
def masked_logit(outputs: np.ndarray, allowed: np.ndarray, option: int) -> np.float32:
    at = np.uint64(option)
    return FORBIDDEN if len(allowed) and not allowed[at] else outputs[at]


@inlined
def _likeliest(outputs: np.ndarray, allowed: np.ndarray, first: int, stop: int) -> int:
    best, top = first, masked_logit(outputs, allowed, first)
    for option in range(first + 1, stop):
        logit = masked_logit(outputs, allowed, option)
        best, top = best + (logit > top) * (option - best), max(top, logit)
    return best


@inlined
def _draw(outputs: np.ndarray, allowed: np.ndarray, first: int, stop: int, rng: np.ndarray) -> int:
    """Walk the softmax's cumulative distribution, from the likeliest option.

    Arithmetic stands in for branches here, since the processor cannot predict a random draw.
    """
    best = _likeliest(outputs, allowed, first, stop)
    top, others = masked_logit(outputs, allowed, best), 0.0
    for other in range(first, stop - 1):
        others += math.exp(masked_logit(outputs, allowed, other + (other >= best)) - top)
    drawn = uniform(rng, -1.0, others)  # the best option's weight, exp(0), lies below zero
    other, passed = first, 0.0
    while other < stop - 2 and drawn >= 0:
        passed += math.exp(masked_logit(outputs, allowed, other + (other >= best)) - top)
        if drawn < passed:
            break
        other += 1
    return best + (drawn >= 0) * (other + (other >= best) - best)


@inlined
def sample(
    sampler: Sampler,
    outputs: np.ndarray,
    allowed: np.ndarray,
    rng: np.ndarray,
    action: np.ndarray,
    bounded: np.ndarray,
) -> bool:
    """Write the sample to `action`, and the environment's scaled and clipped version to `bounded`.

    Returns false if the network has broken down, in which case the environment must not be stepped.
    """
    first, discrete = 0, len(sampler.options)
    for choice in range(discrete):
        stop = first + sampler.options[choice]
        if sampler.greedy:
            action[choice] = _likeliest(outputs, allowed, first, stop) - first
        else:
            action[choice] = _draw(outputs, allowed, first, stop, rng) - first
        first = stop
    continuous = len(action) - discrete
    for dim in range(continuous):
        noise = 0.0 if sampler.greedy else math.exp(outputs[first + continuous + dim]) * normal(rng)
        action[discrete + dim] = outputs[first + dim] + noise

    check = 0.0
    for index in range(len(outputs)):
        check += outputs[index]
    for index in range(len(action)):
        check += action[index]
        to = sampler.mapping[index]
        value = min(max(to.centre + to.scale * action[index], to.low), to.high)
        bounded[index] = np.rint(value) if to.whole else value
    return math.isfinite(check)


@inlined
def score(
    options: np.ndarray,
    outputs: np.ndarray,
    allowed: np.ndarray,
    action: np.ndarray,
    weight: float,
    bonus: float,
    slopes: np.ndarray,
) -> tuple[float, float]:
    """Returns log π(a) and the entropy H. `slopes` gets ∂(weight log π(a) + bonus H)/∂outputs.

    Discrete, with π = softmax(z):
        ∂log π(a)/∂z[k] = [k = a] − π[k]          ∂H/∂z[k] = −π[k] (log π[k] + H)
    Continuous, with ε = (a − μ)/σ:
        ∂log π(a)/∂μ = ε/σ      ∂log π(a)/∂log σ = ε² − 1      ∂H/∂log σ = 1
    """
    log_prob, entropy, first = 0.0, 0.0, 0
    for choice in range(len(options)):
        stop, taken = first + options[choice], first + int(action[choice])
        best = _likeliest(outputs, allowed, first, stop)
        top, total, mean_gap, slopes[best] = masked_logit(outputs, allowed, best), 1.0, 0.0, 1.0
        for other in range(first, stop - 1):
            k = other + (other >= best)
            gap = masked_logit(outputs, allowed, k) - top
            slopes[k] = odds = math.exp(gap)  # π[k] / π[best]
            total, mean_gap = total + odds, mean_gap + odds * gap
        share, log_total = 1 / total, math.log(np.float32(total))
        own_entropy = log_total - mean_gap * share
        for k in range(first, stop):
            p, log_p = slopes[k] * share, masked_logit(outputs, allowed, k) - top - log_total
            slopes[k] = weight * ((k == taken) - p) - bonus * p * (log_p + own_entropy)
        log_prob += masked_logit(outputs, allowed, taken) - top - log_total
        entropy, first = entropy + own_entropy, stop

    continuous = len(action) - len(options)
    for dim in range(continuous):
        mean, log_std = outputs[first + dim], outputs[first + continuous + dim]
        per_std = math.exp(-log_std)
        noise = (action[len(options) + dim] - mean) * per_std
        slopes[first + dim] = weight * noise * per_std
        slopes[first + continuous + dim] = weight * (noise * noise - 1.0) + bonus
        log_prob -= 0.5 * noise * noise + log_std + HALF_LOG_TWO_PI
        entropy += 0.5 + log_std + HALF_LOG_TWO_PI
    return log_prob, entropy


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
