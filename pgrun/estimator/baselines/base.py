"""The baseline's interface, and `baseline=none`."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from pgrun.config.schema import Settings
from pgrun.policy.policy import Backend, Policy
from pgrun.rollout.batch import Batch
from pgrun.state import Composite

Metrics = dict[str, np.ndarray]  # each [runs]


class Context(NamedTuple):
    runs: Sequence[Settings]
    policy: Policy
    episode_limit: int | None
    backend: Backend


class Baseline(Composite):
    """One instance serves every run of a population; G and b are float32 [steps]."""

    def __init__(self, context: Context) -> None:
        self.context, self.parts = context, {}

    def predict(self, batch: Batch, returns: np.ndarray) -> np.ndarray:
        """b. To add no bias, b[i,t] must not depend on episode i's actions from t on."""
        return np.zeros(len(returns), np.float32)

    def fit(self, batch: Batch, returns: np.ndarray) -> Metrics:
        """Learn from the batch that was just predicted, once its gradient has been taken."""
        return {}

    def can_replay(self, steps: int) -> bool:
        """Whether, on up to so many, it keeps to the rules of kernels/replay.py."""
        return False

    def forget(self, shares: np.ndarray) -> None:
        """The actions have shrunk, so earlier returns should keep only this share of their weight."""


class NoBaseline(Baseline):
    """b = 0"""

    def can_replay(self, steps: int) -> bool:
        return True
