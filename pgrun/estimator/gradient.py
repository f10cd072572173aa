"""The estimator that a population's settings describe: episodes in, gradient out."""

import dataclasses

import numpy as np
import torch
from torch import Tensor

from pgrun.estimator.baselines import make_baseline
from pgrun.estimator.baselines.base import Context, Metrics
from pgrun.estimator.objective import surrogate_terms
from pgrun.estimator.steps import ScoredSteps, steps_of
from pgrun.estimator.user_objects import UserObject
from pgrun.estimator.weights import step_weights
from pgrun.policy.policy import Policy
from pgrun.rollout.batch import Batch
from pgrun.state import Composite


@dataclasses.dataclass(frozen=True)
class Weighing:
    returns: Tensor  # G
    advantages: Tensor  # G − b
    weights: Tensor  # w


@dataclasses.dataclass(frozen=True)
class Estimate:
    gradient: Tensor  # [runs, parameters]: −g, since optimisers descend
    terms: Tensor  # [steps]: the loss
    entropy: Tensor  # [steps]
    extra_loss: float | None


class Estimator(Composite):
    def __init__(self, context: Context) -> None:
        self._settings = shared = context.runs[0]
        self._gamma = np.array([run.gamma for run in context.runs])
        bonuses = np.array([run.entropy_bonus for run in context.runs])
        self._entropy_bonus = bonuses if bonuses.any() else None
        self._trains_entropy = bool(bonuses.any() or shared.loss.target)
        self.baseline = make_baseline(context)
        self.parts = {"baseline": self.baseline}
        self._extra_loss = None
        if shared.loss.target:
            self._extra_loss = UserObject(shared.loss, shared.seed, context.device)
            self.parts = {**self.parts, "loss": self._extra_loss}

    def weigh(self, episodes: Batch) -> Weighing:
        returns, baseline = self.baseline.estimate(episodes, self._gamma)
        advantages, shared = returns - baseline, self._settings
        weights = step_weights(
            shared.returns, episodes, advantages, self._gamma, shared.normalize_advantages
        )
        return Weighing(returns, advantages, weights)

    def differentiate(
        self, policy: Policy, episodes: Batch, weights: Tensor, just_acted: bool = True
    ) -> Estimate:
        """Runs share no parameters, so one backward pass over the summed losses serves them all."""
        parameters = policy.parameters.values.detach().requires_grad_()
        scores = policy.score(parameters, episodes, just_acted, self._trains_entropy)
        bonus = None
        if self._entropy_bonus is not None:
            bonus = episodes.by_run.spread_from_host(self._entropy_bonus) * scores.entropy
        terms = surrogate_terms(scores.log_probs, weights, episodes.batch_size, bonus)
        loss, extra = terms.sum(), None
        if self._extra_loss:
            steps = ScoredSteps(
                **vars(steps_of(episodes)),
                log_probs=scores.log_probs,
                entropy=scores.entropy,
                outputs=scores.outputs[:, : len(weights)].T,
                weights=weights,
                parameters=policy.parameters.compact(parameters)[0],
            )
            term = torch.as_tensor(self._extra_loss.call("__call__", steps))
            loss, extra = loss + term, term.item()
        (gradient,) = torch.autograd.grad(loss, parameters)
        return Estimate(gradient, terms.detach(), scores.entropy.detach(), extra)

    def fit(self, episodes: Batch, returns: Tensor) -> Metrics:
        """Learn from a batch, once its gradient has been taken."""
        metrics = self.baseline.fit(episodes, returns)
        if self._extra_loss:
            self._extra_loss.next_batch()
        return metrics


def describe(episodes: Batch, weighing: Weighing, estimate: Estimate) -> Metrics:
    """The metrics of docs/metrics.md that the estimator supplies."""
    runs = episodes.by_run
    columns = estimate.terms, estimate.entropy, weighing.returns, weighing.advantages
    (loss, entropy, _, _), (_, _, before, after) = runs.moments(columns)
    metrics = {
        "loss": loss * runs.lengths + (estimate.extra_loss or 0.0),
        "entropy": entropy,
        "baseline_fit": (before - after) / np.maximum(before, 1e-300),
    }
    if estimate.extra_loss is not None:
        metrics["extra_loss"] = np.array([estimate.extra_loss])
    return metrics
