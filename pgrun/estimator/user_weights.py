"""A user's own weights w, for a population of one. docs/extending.md gives their interface."""

import numpy as np
import torch

from pgrun.config.schema import Settings
from pgrun.estimator.steps import per_step, steps_of
from pgrun.estimator.user_objects import UserObject
from pgrun.rollout.batch import Batch


class UserWeights(UserObject):
    def __init__(self, settings: Settings, device: str) -> None:
        super().__init__(settings.weights, settings.seed, device)
        self._settings = settings

    def __call__(self, batch: Batch, returns: np.ndarray, baseline: np.ndarray) -> np.ndarray:
        steps = steps_of(batch, returns, self._settings, self.device)
        weights = self.call("__call__", steps, torch.tensor(baseline, device=self.device))
        return per_step(weights, returns, str(self._settings.weights.target))
