"""A user's own baseline class, for a population of one. docs/extending.md gives its interface."""

import numpy as np
import torch
from torch import Tensor

from pgrun.errors import UsageError
from pgrun.estimator.baselines.base import Baseline, Context, Metrics
from pgrun.estimator.steps import steps_of
from pgrun.estimator.user_objects import UserObject
from pgrun.rollout.batch import Batch


class UserBaseline(Baseline):
    def __init__(self, context: Context) -> None:
        super().__init__(context)
        (run,) = context.runs
        self._name = run.baseline.target
        self._user = UserObject(run.baseline, run.seed, context.device, context.observation_size)
        self.parts = {"user": self._user}

    def predict(self, episodes: Batch, returns: Tensor) -> Tensor:
        with torch.no_grad():
            values = torch.as_tensor(self._user.call("predict", steps_of(episodes)))
        if values.shape != returns.shape:
            raise UsageError(
                f"{self._name}.predict must return one value for each step, shape "
                f"{tuple(returns.shape)}, but it returned shape {tuple(values.shape)}."
            )
        return values.detach().to(returns)

    def fit(self, episodes: Batch, returns: Tensor) -> Metrics:
        has_fit = hasattr(self._user.instance, "fit")
        metrics = (has_fit and self._user.call("fit", steps_of(episodes), returns.clone())) or {}
        self._user.next_batch()
        return {str(name): np.array([torch.as_tensor(v).item()]) for name, v in metrics.items()}
