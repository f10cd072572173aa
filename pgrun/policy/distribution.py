"""The action distribution: a softmax for each choice and a Gaussian for each real, all independent."""

import math

import torch
from torch import Tensor
from torch.nn.functional import pad

from pgrun.actions import Actions

# A forbidden option's logit: finite, so that its probability of 0 times its log is 0 and not NaN.
FORBIDDEN = -1e30
_HALF_LOG_TWO_PI = 0.5 * math.log(2 * math.pi)


def score(
    space: Actions, outputs: Tensor, log_std: Tensor | None, actions: Tensor, allowed: Tensor
) -> tuple[Tensor, Tensor]:
    """Each step's log π(a | s) and entropy. Every argument but `space` is [steps, ...].

    Reals are scored as drawn, before they are mapped to the environment's bounds.
    """
    steps = len(outputs)
    outputs, actions = _steps_last(outputs), _steps_last(actions)
    log_probs, entropies = [], []

    start, masks = 0, _steps_last(allowed) if allowed.shape[1] else None
    for choice, options in enumerate(space.options.tolist()):
        logits = outputs if options == space.outputs else outputs[start : start + options]
        if masks is not None:
            logits = logits.where(masks[start : start + options], FORBIDDEN)
        log_p = logits.log_softmax(0)
        log_probs.append(log_p.gather(0, actions[choice : choice + 1].long()))
        entropies.append(-(log_p.exp() * log_p))
        start += options

    if log_std is not None:
        log_std = _steps_last(log_std)
        noise = (actions[len(space.options) :] - outputs[start:]) * (-log_std).exp()
        log_probs.append(-0.5 * noise * noise - log_std - _HALF_LOG_TWO_PI)
        entropies.append(log_std + (0.5 + _HALF_LOG_TWO_PI))

    return _summed(log_probs)[:steps], _summed(entropies)[:steps]


def _steps_last(values: Tensor) -> Tensor:
    """Transpose, and pad the steps to whole SIMD vectors.

    torch is many times faster along a long last axis. It rounds leftover elements differently from
    those in whole vectors, so without the padding a run's last bits would depend on its neighbours.
    """
    return pad(values.T, (0, 64 - len(values) % 64))


def _summed(parts: list[Tensor]) -> Tensor:
    return (parts[0] if len(parts) == 1 else torch.cat(parts)).sum(0)
