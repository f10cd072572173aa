"""The action distribution: a softmax for each choice and a Gaussian for each real, all independent."""

import math

import torch
from torch import Tensor

from pgrun.envs.actions import Actions
from pgrun.policy.steps_last import steps_last

# A forbidden option's logit: finite, so that its probability of 0 times its log is 0 and not NaN.
FORBIDDEN = -1e30
_HALF_LOG_TWO_PI = 0.5 * math.log(2 * math.pi)


def score(
    space: Actions,
    outputs: Tensor,
    log_std: Tensor | None,
    actions: Tensor,
    allowed: Tensor,
    trains_entropy: bool,
) -> tuple[Tensor, Tensor]:
    """Each step's log π(a | s) and entropy. `outputs` is steps-last, and the rest [steps, ...].

    Reals are scored as drawn, before they are mapped to the environment's bounds.
    """
    steps, actions = actions.shape[0], steps_last(actions)
    log_probs, negative_entropies = [], []

    start, masks = 0, steps_last(allowed) if allowed.shape[1] else None
    for choice, options in enumerate(space.options.tolist()):
        logits = _rows(outputs, start, start + options)
        if masks is not None:
            logits = logits.where(masks[start : start + options], FORBIDDEN)
        log_p = logits.log_softmax(0)
        log_probs.append(log_p.gather(0, _rows(actions, choice, choice + 1).long()))
        log_p = log_p if trains_entropy else log_p.detach()
        negative_entropies.append(log_p.exp() * log_p)
        start += options

    if log_std is not None:
        log_std = steps_last(log_std)
        means, draws = _rows(outputs, start, space.outputs), actions[len(space.options) :]
        noise = (draws - means) * (-log_std).exp()
        log_probs.append(-0.5 * noise * noise - log_std - _HALF_LOG_TWO_PI)
        negative_entropies.append(-(0.5 + _HALF_LOG_TWO_PI) - log_std)

    return _summed(log_probs, steps), -_summed(negative_entropies, steps)


# Each torch call costs as much as 50 steps' arithmetic, so these two skip the ones that do nothing.


def _rows(table: Tensor, start: int, stop: int) -> Tensor:
    return table if stop - start == table.shape[0] else table[start:stop]


def _summed(parts: list[Tensor], steps: int) -> Tensor:
    table = parts[0] if len(parts) == 1 else torch.cat(parts)
    return (table.view(-1) if table.shape[0] == 1 else table.sum(0))[:steps]
