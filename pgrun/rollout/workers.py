"""Rollouts of a Gymnasium environment, shared between this process and worker processes."""

import contextlib
import ctypes
import time
import traceback
from multiprocessing.connection import Connection
from typing import Any

import numpy as np

from pgrun.config.schema import Settings
from pgrun.envs.catalogue import EnvFacts, inspect_env
from pgrun.errors import UsageError
from pgrun.policy.distribution import Sampler
from pgrun.policy.policy import Policy
from pgrun.rollout.base import Request, Rollout, just_enough
from pgrun.rollout.batch import Batch, join
from pgrun.rollout.gym_player import GymPlayer, NextEpisode
from pgrun.state import State
from pgrun.system.numerics import repeatable_numerics
from pgrun.system.processes import Child, Cores

# Below this much play, handing out work costs more than it saves.
_WORTH_SHARING_SECONDS = 0.003


class _Progress(ctypes.Structure):
    """Of one run's batch."""

    _fields_ = (("episodes_started", ctypes.c_int64), ("steps_finished", ctypes.c_int64))


def _queue(request: Request, run: int, progress: _Progress, lock: Any) -> NextEpisode:
    """Each process takes the next unplayed episode. Who plays one makes no difference to it."""
    size = int(request.sizes[run])

    def next_episode(finished_steps: int) -> int | None:
        with lock:
            progress.steps_finished += finished_steps
            if (progress.steps_finished if request.by_steps else progress.episodes_started) >= size:
                return None
            progress.episodes_started += 1
            return progress.episodes_started - 1

    return next_episode


class GymRollout(Rollout):
    """`make` holds further arguments for the environment."""

    def __init__(
        self,
        policy: Policy,
        env: EnvFacts,
        settings: Settings,
        cores: Cores,
        greedy: bool,
        **make: Any,
    ) -> None:
        super().__init__(policy, env, greedy)
        self._settings, self._cores = settings, cores
        self.player = GymPlayer(settings, env, self.sampler, **make)
        self._workers: list[Child] = []
        self._progress: Any = None  # shared with them
        self._most_players = cores.count if cores.start_method else 1
        self._seconds_of_play = _WORTH_SHARING_SECONDS * self._most_players

    def play(self, request: Request) -> Batch:
        state, parts, counts = self.policy.state(), [], np.zeros_like(request.sizes)
        for run in request.sizes.nonzero()[0].tolist():
            own = {name: rows[run : run + 1] for name, rows in state.items()}
            parts.append(self._play_run(request, run, own))
            counts[run] = len(parts[-1].lengths)
        return join(parts, counts)

    def _play_run(self, request: Request, run: int, policy: State) -> Batch:
        size, worth = int(request.sizes[run]), int(self._seconds_of_play / _WORTH_SHARING_SECONDS)
        workers = self._start_workers(min(self._most_players - 1, size - 1, worth))
        progress, lock = _Progress(), contextlib.nullcontext()
        if workers:
            progress, lock = self._progress.get_obj(), self._progress.get_lock()
            progress.episodes_started = progress.steps_finished = 0
        for worker in workers:
            worker.pipe.send((request, run, policy))
        began = time.perf_counter()
        indices, batch = self.player.play(
            request, run, policy, _queue(request, run, progress, lock)
        )
        parts = [batch]
        for worker in workers:
            theirs, part = _reply(worker)
            indices, parts = indices + theirs, [*parts, part]
        self._seconds_of_play = (time.perf_counter() - began) * len(parts)
        if not workers:
            return batch
        batch, order = join(parts, np.array([len(indices)])), np.argsort(indices)
        if request.by_steps:
            return just_enough(batch, order, np.array([size]))
        return batch.select(order, batch.counts)

    def _start_workers(self, count: int) -> list[Child]:
        while len(self._workers) < count:
            self._progress = self._progress or self._cores.context.Value(_Progress)
            arguments = self._settings, self.sampler, self._progress
            self._workers.append(Child(self._cores, _serve, *arguments))
        return self._workers[:count]

    def close(self) -> None:
        for worker in self._workers:
            worker.dismiss()
        self.player.close()


def _reply(worker: Child) -> tuple[list[int], Batch]:
    try:
        reply = worker.pipe.recv()
    except (EOFError, ConnectionResetError):
        raise RuntimeError("A process that was stepping the environment died.") from None
    if isinstance(reply, Exception):
        raise reply
    return reply


def _serve(pipe: Connection, settings: Settings, sampler: Sampler, progress: Any) -> None:
    with repeatable_numerics(settings.uses_torch):
        player = GymPlayer(settings, inspect_env(settings.env), sampler)
        for request, run, policy in iter(pipe.recv, None):
            queue = _queue(request, run, progress.get_obj(), progress.get_lock())
            reply: Any
            try:
                reply = player.play(request, run, policy, queue)
            except UsageError as error:
                reply = error
            except Exception as error:
                reply = RuntimeError(f"{type(error).__name__}: {error}")
                reply.add_note(f"Raised in a worker process:\n{traceback.format_exc()}")
            pipe.send(reply)
        player.close()
