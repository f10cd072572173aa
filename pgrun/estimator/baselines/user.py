"""A user's own baseline class, for a population of one. docs/extending.md gives its interface."""

import numpy as np
import torch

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
        self._user = UserObject(
            run.baseline, run.seed, context.backend.device, context.observation_size
        )
        self.parts = {"user": self._user}

    def predict(self, batch: Batch, returns: np.ndarray) -> np.ndarray:
        with torch.no_grad():
            values = torch.as_tensor(self._user.call("predict", steps_of(batch, self._user.device)))
        if values.shape != returns.shape:
            raise UsageError(
                f"{self._name}.predict must return one value for each step, shape "
                f"{returns.shape}, but it returned shape {tuple(values.shape)}."
            )
        return values.detach().float().cpu().numpy().copy()

    def fit(self, batch: Batch, returns: np.ndarray) -> Metrics:
        user, metrics = self._user, None
        if hasattr(user.instance, "fit"):
            targets = torch.tensor(returns, device=user.device)
            metrics = user.call("fit", steps_of(batch, user.device), targets)
        user.next_batch()
        return {str(k): np.array([torch.as_tensor(v).item()]) for k, v in (metrics or {}).items()}
