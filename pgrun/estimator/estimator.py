"""The estimator that a population's settings describe: a batch in, an objective out."""

from typing import NamedTuple

import numpy as np

from pgrun.estimator.baselines import make_baseline
from pgrun.estimator.baselines.base import Baseline, Context, Metrics
from pgrun.estimator.baselines.value import Value
from pgrun.estimator.gradient import surrogate
from pgrun.estimator.returns import lambda_return, reward_to_go
from pgrun.estimator.weights import ignore_if_alike, step_weights
from pgrun.policy.policy import Policy
from pgrun.rollout.batch import Batch
from pgrun.state import Composite
from pgrun.updates.objective import Objective


class Estimate(NamedTuple):
    returns: np.ndarray  # G
    baseline: np.ndarray  # b
    weights: np.ndarray  # w
    monte_carlo: np.ndarray  # G at λ = 1, for the baseline_fit metric


class Estimator(Composite):
    def __init__(self, context: Context, baseline: Baseline | None = None) -> None:
        self._settings = shared = context.runs[0]
        self.gamma = np.array([run.gamma for run in context.runs])
        self.entropy_bonus = np.array([run.entropy_bonus for run in context.runs])
        self._gae_lambda = np.array([run.critic.gae_lambda for run in context.runs])
        self._uses_critic = ((self._gae_lambda < 1) | shared.critic.bootstrap) & shared.has_critic
        self._bootstraps = bool(self._uses_critic.any())
        self.baseline = baseline or make_baseline(context)
        self.parts = {"baseline": self.baseline}

    def estimate(self, batch: Batch) -> Estimate:
        returns, monte_carlo = self._returns(batch)
        baseline = self.baseline.predict(batch, returns)
        return Estimate(returns, baseline, self.weights(batch, returns, baseline), monte_carlo)

    def weights(self, batch: Batch, returns: np.ndarray, baseline: np.ndarray) -> np.ndarray:
        kind, normalize = self._settings.returns, self._settings.normalize_advantages
        weights = step_weights(kind, batch.layout, returns, baseline, self.gamma, normalize)
        if normalize and self._bootstraps:
            ignore_if_alike(batch.layout, batch.rewards, batch.lengths, self._uses_critic, weights)
        return weights

    def _returns(self, batch: Batch) -> tuple[np.ndarray, np.ndarray]:
        """G, and G at λ = 1."""
        layout, rewards, gamma = batch.layout, batch.rewards, self.gamma
        if not (self._bootstraps and isinstance(self.baseline, Value)):
            returns = reward_to_go(layout, rewards, gamma)
            return returns, returns
        critic = self.baseline.evaluate(batch)
        known = layout, rewards, critic.values, critic.final_values, gamma
        return lambda_return(*known, self._gae_lambda), lambda_return(*known, np.ones(len(gamma)))

    def objective(self, policy: Policy, batch: Batch, estimate: Estimate) -> Objective:
        return surrogate(policy, batch, estimate.weights, self.entropy_bonus)

    def fit(self, batch: Batch, returns: np.ndarray) -> Metrics:
        """Learn from a batch, once its gradient has been taken. Returns the baseline's metrics."""
        return self.baseline.fit(batch, returns)
