"""From an observation to an action: the kernel code that all rollouts share."""

import math
from typing import Any

import numpy as np

from pgrun.envs.actions import CENTRE, HIGH, LOW, SCALE
from pgrun.kernels.link import inlined
from pgrun.kernels.randomness import normal, uniform
from pgrun.policy.normaliser import CLIP

# Columns of a schedule, which has a row for each episode to play. An episode's action noise comes
# from (seed, number), and its environment's randomness from (seed, start).
RUN, SEED, NUMBER, START = range(4)


@inlined
def write_input(
    observation: np.ndarray, shift: np.ndarray, scale: np.ndarray, scratch: np.ndarray, at: int
) -> None:
    """Put the observation where the network reads it, standardised if there is a `shift`."""
    for index in range(len(observation)):
        value = observation[index]
        if len(shift):
            value = (value - shift[index]) * scale[index]
            value = CLIP if value > CLIP else -CLIP if value < -CLIP else value
        scratch[np.uint64(at + index)] = value


@inlined
def _choose(logits: np.ndarray, rng: np.ndarray, greedy: bool) -> int:
    """Draw from the softmax by walking its cumulative distribution."""
    best = 0
    for option in range(1, len(logits)):
        if logits[option] > logits[best]:
            best = option
    if greedy:
        return best
    others = 0.0
    for option in range(len(logits)):
        if option != best:
            others += math.exp(logits[option] - logits[best])
    remaining = uniform(rng, -1.0, others)  # the best option's weight, exp(0), lies below zero
    if remaining < 0:
        return best
    if len(logits) == 2:
        return 1 - best
    for option in range(len(logits)):
        if option != best:
            remaining -= math.exp(logits[option] - logits[best])
            if remaining < 0:
                return option
    return best


@inlined
def sample(
    outputs: np.ndarray,
    log_std: np.ndarray,
    space: tuple[Any, ...],
    rng: np.ndarray,
    action: np.ndarray,
    mapped: np.ndarray,
) -> bool:
    """Write the raw draw to `action` and the environment's version to `mapped`.

    Returns false if the network has broken down, in which case the environment must not be stepped.
    """
    options, mapping, greedy = space
    at = 0
    for choice in range(len(options)):
        action[choice] = _choose(outputs[at : at + options[choice]], rng, greedy)
        at += options[choice]
    for real in range(len(action) - len(options)):
        noise = 0.0 if greedy else math.exp(log_std[real]) * normal(rng)
        action[len(options) + real] = outputs[at + real] + noise
    check = 0.0
    for index in range(len(outputs)):
        check += outputs[index]
    for index in range(len(action)):
        check += action[index]
        value = mapping[CENTRE, index] + mapping[SCALE, index] * action[index]
        mapped[index] = min(max(value, mapping[LOW, index]), mapping[HIGH, index])
    return math.isfinite(check)
