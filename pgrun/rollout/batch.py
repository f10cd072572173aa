"""A batch of whole episodes from every run of a population: what rollouts make and estimators read."""

import copy
import dataclasses
from collections.abc import Sequence
from functools import cached_property
from typing import Any, Self

import numpy as np
import torch
from torch import Tensor

from pgrun.kernels.segments import Segments

_PER_STEP = ("observations", "actions", "outputs", "allowed", "rewards")
_PER_EPISODE = ("run", "lengths", "episode_returns", "terminated", "final_observations")


@dataclasses.dataclass(frozen=True)
class Batch:
    """Steps lie end to end, ordered by run, then episode, then time."""

    num_runs: int

    observations: Tensor  # [steps, observation size]
    actions: Tensor  # [steps, action size]: the raw draws, before mapping to the bounds
    outputs: Tensor  # [steps, outputs]: what the network gave when it acted
    allowed: Tensor  # [steps, logits]: the action mask; no columns when masks are off
    rewards: Tensor  # [steps]

    run: np.ndarray  # [episodes]: the row of the population that played each
    lengths: np.ndarray
    episode_returns: np.ndarray  # undiscounted
    terminated: np.ndarray  # false where only a time limit ended the episode
    final_observations: np.ndarray

    @property
    def device(self) -> torch.device:
        return self.rewards.device

    @cached_property
    def by_episode(self) -> Segments:
        return Segments(self.lengths, self.device)

    @cached_property
    def by_run(self) -> Segments:
        steps = np.bincount(self.run, self.lengths, self.num_runs)
        return Segments(steps.astype(np.int64), self.device)

    @cached_property
    def episodes_by_run(self) -> Segments:
        """Segments of the per-episode arrays. Their lengths are each run's N."""
        return Segments(np.bincount(self.run, minlength=self.num_runs), self.device)

    @property
    def t(self) -> Tensor:
        """[steps]: the time within the episode, from 0."""
        return self.by_episode.position

    @cached_property
    def batch_size(self) -> Tensor:
        """[steps]: N, the number of episodes in the batch of this step's run."""
        return self.by_run.spread_from_host(self.episodes_by_run.lengths)

    def run_and_time(self, width: int) -> Tensor:
        """[steps]: each step's place in a flattened table of [runs, width] that is indexed by t."""
        return self.by_run.index * width + self.t

    def with_observations(self, observations: Tensor, finals: np.ndarray) -> Self:
        changed = copy.copy(self)  # keeps the segments already worked out
        vars(changed).update(observations=observations, final_observations=finals)
        return changed

    def select(self, episodes: np.ndarray) -> Self:
        """The given episodes, in the given order."""
        chosen = Segments(self.lengths[episodes], self.device)
        starts = torch.as_tensor(self.by_episode.bounds[episodes], device=self.device)
        return self._take(episodes, chosen.spread(starts) + chosen.position)

    def at_time(self, t: int) -> tuple[Self, Tensor]:
        """Step t of each episode that lasts so long, as one-step episodes, and where those were."""
        episodes = np.flatnonzero(self.lengths > t)
        steps = torch.as_tensor(self.by_episode.bounds[episodes] + t, device=self.device)
        taken = self._take(episodes, steps)
        return dataclasses.replace(taken, lengths=np.ones_like(episodes)), steps

    def _take(self, episodes: np.ndarray, steps: Tensor) -> Self:
        fields: dict[str, Any] = {name: getattr(self, name)[episodes] for name in _PER_EPISODE}
        fields |= {name: getattr(self, name).index_select(0, steps) for name in _PER_STEP}
        return dataclasses.replace(self, **fields)

    @classmethod
    def join(cls, parts: Sequence[Self]) -> Self:
        fields: dict[str, Any] = {}
        for name in (*_PER_STEP, *_PER_EPISODE):
            concatenate: Any = torch.cat if name in _PER_STEP else np.concatenate
            fields[name] = concatenate([getattr(part, name) for part in parts])
        return cls(parts[0].num_runs, **fields)
