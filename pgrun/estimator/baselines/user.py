"""A user's own baseline class, for a population of one. docs/extending.md gives its interface."""

import numpy as np
import torch

from pgrun.estimator.baselines.base import Baseline, Context, Metrics
from pgrun.estimator.steps import Steps, per_step, steps_of
from pgrun.estimator.user_objects import UserObject
from pgrun.rollout.batch import Batch


class UserBaseline(Baseline):
    def __init__(self, context: Context) -> None:
        super().__init__(context)
        (run,) = context.runs
        self._name = run.baseline.target
        self._user = UserObject(
            run.baseline, run.seed, context.backend.device, context.policy.observation_size
        )
        self.parts = {"user": self._user}

    def _steps(self, batch: Batch, returns: np.ndarray) -> Steps:
        return steps_of(batch, returns, self.context.runs[0], self._user.device)

    def predict(self, batch: Batch, returns: np.ndarray) -> np.ndarray:
        with torch.no_grad():
            values = self._user.call("predict", self._steps(batch, returns))
        return per_step(values, returns, f"{self._name}.predict")

    def fit(self, batch: Batch, returns: np.ndarray) -> Metrics:
        user, metrics = self._user, None
        if hasattr(user.instance, "fit"):
            steps = self._steps(batch, returns)
            metrics = user.call("fit", steps, steps.returns)
        user.next_batch()
        return {str(k): np.array([torch.as_tensor(v).item()]) for k, v in (metrics or {}).items()}
