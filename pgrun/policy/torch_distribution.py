"""The action distribution in torch, for users' loss terms and for policies that leave pgrun."""

import torch
from torch import Tensor

from pgrun.envs.actions import Actions
from pgrun.policy.distribution import FORBIDDEN, HALF_LOG_TWO_PI


class Distribution:
    """For a batch of `outputs`, and a mask `allowed` if there is one."""

    def __init__(self, space: Actions, outputs: Tensor, allowed: Tensor | None) -> None:
        logits, self._means, self._log_std = outputs.split(
            [space.logits, *[space.continuous] * 2], 1
        )
        if allowed is not None:
            logits = logits.where(allowed, float(FORBIDDEN))
        self._logits = logits.split(space.options.tolist(), 1) if space.logits else ()
        self._has_continuous = bool(space.continuous)

    def log_prob(self, actions: Tensor) -> Tensor:
        noise = (actions[:, len(self._logits) :] - self._means) / self._log_std.exp()
        total = -(0.5 * noise.square() + self._log_std + HALF_LOG_TWO_PI).sum(1)
        for choice, logits in enumerate(self._logits):
            total = total + logits.log_softmax(1).gather(1, actions[:, choice, None].long())[:, 0]
        return total

    def entropy(self) -> Tensor:
        total = (0.5 + self._log_std + HALF_LOG_TWO_PI).sum(1)
        for logits in self._logits:
            total = total - (logits.softmax(1) * logits.log_softmax(1)).sum(1)
        return total

    def sample(self, greedy: bool) -> Tensor:
        draws = []
        for logits in self._logits:
            if not greedy:  # the largest of logits plus Gumbel noise is a draw from their softmax
                logits = logits - (-torch.rand_like(logits).clamp(1e-30, 1 - 1e-7).log()).log()
            draws.append(logits.argmax(1, keepdim=True).to(logits.dtype))
        if self._has_continuous:
            noise = 0 if greedy else self._log_std.exp() * torch.randn_like(self._means)
            draws.append(self._means + noise)
        return torch.cat(draws, dim=1)
