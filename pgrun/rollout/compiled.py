"""Rollouts of compiled dynamics on the CPU."""

from typing import Any

import numpy as np
import torch

from pgrun.envs.catalogue import EnvFacts
from pgrun.kernels.link import cpu_kernel
from pgrun.policy.mlp import Mlp
from pgrun.policy.mlp_kernels import row_length
from pgrun.policy.policy import Policy
from pgrun.rollout.acting import RUN
from pgrun.rollout.base import Rollout
from pgrun.rollout.batch import Batch
from pgrun.rollout.episode_loop import bindings, play_together

_LOCKSTEP_EPISODES = 32
_STEP_COST = 1500  # of sampling and physics, in the multiply-adds that `Threads` counts


def _play_range(
    first: int,
    stop: int,
    task: tuple[Any, ...],
    network: tuple[Any, ...],
    space: tuple[Any, ...],
    books: tuple[Any, ...],
    log: tuple[Any, ...],
    scratch: np.ndarray,
) -> None:
    schedule, most = task[0], len(scratch) // row_length(network[1])
    while first < stop:
        end = first + 1
        while end < min(first + most, stop) and schedule[end, RUN] == schedule[first, RUN]:
            end += 1
        play_together(first, end, task, network, space, books, log, scratch)
        first = end


@cpu_kernel
def _sort_steps(log: tuple[Any, ...], starts: np.ndarray, steps: tuple[Any, ...]) -> None:
    cursor, places, observations, actions, outputs, rewards = log
    for row in range(cursor[0]):
        to = np.uint64(starts[places[row, 0]] + places[row, 1])
        for index in range(observations.shape[1]):
            steps[0][to, index] = observations[row, index]
        for index in range(actions.shape[1]):
            steps[1][to, index] = actions[row, index]
        for index in range(outputs.shape[1]):
            steps[2][to, index] = outputs[row, index]
        steps[3][to] = rewards[row]


class CompiledRollout(Rollout):
    def __init__(self, policy: Policy, env: EnvFacts, greedy: bool = False) -> None:
        super().__init__(policy, env, greedy)
        assert env.dynamics and isinstance(policy.network, Mlp)
        self._mlp = policy.network
        self._kernel = cpu_kernel(_play_range, **bindings(env.dynamics))
        threads = range(self._mlp.threads.count)
        self._logs = [self._new_log(0) for _ in threads]
        self._scratches = [self._mlp.scratch(_LOCKSTEP_EPISODES) for _ in threads]
        self._mean_length = float(min(env.max_episode_steps, 100))

    def _new_log(self, rows: int) -> tuple[Any, ...]:
        return np.zeros(1, np.int64), np.empty((rows, 2), np.int32), *self.step_arrays(rows)

    def play(self, schedule: np.ndarray, purpose: int) -> Batch:
        task = (schedule, purpose, self.env.max_episode_steps)
        network, books = self.network(torch.Tensor.numpy), self.books(len(schedule))

        def job(thread: int, first: int, stop: int) -> tuple[Any, ...]:
            log, scratch = self._logs[thread], self._scratches[thread]
            rows = int(2 * self._mean_length * (stop - first))
            while True:
                if len(log[1]) < rows:
                    log = self._logs[thread] = self._new_log(2 * rows)
                log[0][0] = 0
                self._kernel(first, stop, task, network, self.space, books, log, scratch)
                if log[0][0] <= len(log[1]):
                    return log
                self.check_growth(len(log[1]))
                rows = 2 * len(log[1])  # it filled up; replaying gives the same episodes

        work = self._mean_length * len(schedule) * (self._mlp.size + _STEP_COST)
        logs = self._mlp.threads.share(job, len(schedule), work)
        ends = books[0].cumsum()
        steps = self.step_arrays(total := int(ends[-1]))
        for log in logs:
            _sort_steps(log, ends - books[0], steps)
        self._mean_length = total / len(schedule)
        observations, actions, outputs, rewards = map(torch.from_numpy, steps)
        allowed = torch.from_numpy(np.empty((total, 0), bool))
        return Batch(
            len(network[0]), observations, actions, outputs, allowed, rewards,
            schedule[:, RUN].copy(), *books[:4],
        )  # fmt: skip
