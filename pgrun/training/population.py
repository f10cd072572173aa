"""Runs that train as one computation: every array has a leading run axis."""

from collections.abc import Sequence

import numpy as np
import torch
from torch import Tensor

from pgrun.config.schema import Settings
from pgrun.envs.catalogue import inspect_env
from pgrun.estimator.baselines.base import Context
from pgrun.estimator.gradient import Estimator
from pgrun.kernels.randomness import EVALUATION, TRAINING
from pgrun.kernels.threads import Threads
from pgrun.policy.policy import Policy
from pgrun.rollout.batch import Batch
from pgrun.rollout.batches import Batches, make_rollout, schedule
from pgrun.state import Composite
from pgrun.system.processes import Cores
from pgrun.training.counters import Counters
from pgrun.updates.optimisers import OPTIMISERS, clipped


class Population(Composite):
    """`runs` may differ only in the numbers that `sweep.pieces` lists."""

    def __init__(self, runs: Sequence[Settings], device: torch.device, cores: Cores) -> None:
        self.settings = shared = runs[0]
        self.device, self.env = device, inspect_env(shared.env)
        self._threads = Threads(cores.count)
        env = self.env
        self.policy = Policy(runs, env.observation_shape, env.actions, device, self._threads)
        self.batches = Batches(runs, make_rollout(runs, self.policy, env, cores))
        self.estimator = Estimator(
            Context(runs, env.observation_size, env.max_episode_steps, device, self._threads)
        )
        self.optimiser = OPTIMISERS[shared.optimizer](self.policy.parameters)
        self.tally = Counters(runs)
        self.parts = {
            "policy": self.policy,
            "optimiser": self.optimiser,
            "estimator": self.estimator,
            "tally": self.tally,
        }
        self._lr = np.array([run.lr for run in runs])
        self._clip = np.array([run.clip_grad_norm or 0.0 for run in runs])
        self._eval_every = np.array([run.eval_every or 0 for run in runs])

    def collect(self, active: np.ndarray) -> Batch:
        return self.batches.collect(active, self.tally.episodes, TRAINING)

    def learning_rates(self) -> np.ndarray:
        return self._lr * (1 - self.tally.budget_used) if self.settings.lr_decay else self._lr

    def descend(self, gradient: Tensor, rates: np.ndarray) -> None:
        if self.settings.clip_grad_norm:
            gradient = clipped(gradient, self._clip)
        self.optimiser.step(gradient, rates)

    def evaluate_where_due(self, batch: Batch) -> np.ndarray:
        """The mean return of fresh episodes if `batch` passed a multiple of `eval_every`, else NaN."""
        now = self.tally.episodes
        due = now // self._eval_every > (now - batch.episodes_by_run.lengths) // self._eval_every
        means, count = np.full(len(due), np.nan), self.settings.eval_episodes
        if due.any():
            rows = schedule(self.batches.seeds, self.tally.updates * count, due * count)
            played = self.batches.rollout.play(rows, EVALUATION)
            means[due] = played.episode_returns.reshape(-1, count).mean(1)
        return means

    def close(self) -> None:
        self.batches.rollout.close()
        self._threads.close()
