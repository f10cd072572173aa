"""What the critic sees at each step: the observation, the policy's features, and the time."""

import math
from typing import Any

import numpy as np

from pgrun.kernels.each import Layout, PerStep, each_run
from pgrun.policy.chunks import LARGE_OBSERVATION, Deferred
from pgrun.policy.policy import Policy
from pgrun.rollout.batch import Batch


@each_run
def _with_time(seen: PerStep, t: PerStep, limit: int, inputs: PerStep) -> None:
    """The time goes from −1 to 1 over the longest episode. With a `limit` of 0, it is logarithmic."""
    for step in range(len(t)):
        for column in range(seen.shape[1]):
            inputs[step, column] = seen[step, column]
        inputs[step, -1] = (t[step] / (limit / 2) if limit else math.log1p(t[step]) / 4) - 1


class CriticInputs:
    """The features are the policy's memory, or what its convolutions found, as they were when it acted.

    They do not depend on the step's action, so they add no bias. They stand in for a large observation.
    """

    def __init__(self, policy: Policy, sees_time: bool, episode_limit: int | None) -> None:
        self._network, self._sees_time, self._limit = policy.network, sees_time, episode_limit or 0
        features, observation = policy.network.feature_size, policy.observation_size
        self._sees_observation = not features or observation <= LARGE_OBSERVATION
        self.are_deferred = policy.defers and self._sees_observation
        self.size = observation * self._sees_observation + features + sees_time

    def of_steps(self, batch: Batch) -> Any:
        seen = self._joined(batch.observations, batch.features)
        if not self._sees_time:
            return seen
        if not self.are_deferred:
            return self._timed(seen, batch.t, batch.layout)
        return Deferred(
            lambda rows: self._timed(
                np.asarray(seen[rows]), batch.t[rows], Layout.of_steps(len(rows))
            ),
            np.arange(len(seen)),
        )

    def of_final_observations(self, batch: Batch) -> np.ndarray:
        """For bootstrapping, under which the critic sees no time."""
        features = batch.features[batch.lengths.cumsum() - 1]
        if self._network.feature_size:
            act = self._network.frozen()
            features = act(batch.final_observations, Layout.of_runs(batch.counts), features)[1]
        return self._joined(batch.final_observations, features)

    def _joined(self, observations: np.ndarray, features: np.ndarray) -> np.ndarray:
        if not self._network.feature_size:
            return observations
        return np.hstack([observations, features]) if self._sees_observation else features

    def _timed(self, seen: np.ndarray, t: np.ndarray, layout: Layout) -> np.ndarray:
        return _with_time(layout, seen, t, self._limit, np.empty((len(t), self.size), np.float32))
