"""A baseline, a loss term and weights of one's own, in plain torch.

pgrun experiment=plain baseline._target_=ideas.TimeBaseline +baseline.lr=0.3
pgrun experiment=plain loss._target_=ideas.LogitPenalty +loss.weight=0.01
pgrun experiment=plain update=clipped shared_start=true group_size=4 weights._target_=ideas.Grpo
"""

import torch
from torch import Tensor, nn

from pgrun.estimator.steps import ScoredSteps, Steps


class TimeBaseline(nn.Module):
    """b = a learned line in t."""

    def __init__(self, observation_size: int, lr: float = 0.1) -> None:
        super().__init__()
        self.line = nn.Linear(1, 1)
        self.optimiser = torch.optim.Adam(self.parameters(), lr=lr)

    def predict(self, steps: Steps) -> Tensor:
        return self.line(steps.t[:, None] / 100)[:, 0]

    def fit(self, steps: Steps, returns: Tensor) -> dict[str, Tensor]:
        error = (self.predict(steps) - returns).square().mean()
        self.optimiser.zero_grad()
        error.backward()
        self.optimiser.step()
        return {"baseline_error": error}  # logged as train/baseline_error


class LogitPenalty:
    """Keeps the logits small, so that the policy goes on exploring."""

    def __init__(self, weight: float = 0.01) -> None:
        self.weight = weight

    def __call__(self, steps: ScoredSteps) -> Tensor:
        return self.weight * steps.outputs.square().sum() / steps.num_episodes


class Grpo:
    """Each episode's return, standardised within its group, weighs all its steps (Shao et al., 2024)."""

    def __call__(self, steps: Steps, baseline: Tensor) -> Tensor:
        starts = steps.t == 0
        returns = steps.returns[starts].view(int(steps.group[-1]) + 1, -1)  # [groups, group_size]
        scores = (returns - returns.mean(1, keepdim=True)) / (returns.std(1, keepdim=True) + 1e-8)
        return scores.flatten()[steps.episode]
