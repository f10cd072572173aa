"""Worker processes that share a run's episodes of a stateless Gymnasium environment."""

import contextlib
import ctypes
import functools
import time
import traceback
from multiprocessing.connection import Connection
from typing import Any

import numpy as np

from pgrun.config.schema import Settings
from pgrun.envs.catalogue import inspect_env
from pgrun.envs.instance import Instance
from pgrun.errors import UsageError
from pgrun.policy.distribution import Sampler
from pgrun.rollout.base import Request, just_enough
from pgrun.rollout.batch import Batch, join
from pgrun.rollout.gym_player import GymPlayer, NextEpisode
from pgrun.state import State
from pgrun.system.notices import notices_to
from pgrun.system.numerics import repeatable_numerics
from pgrun.system.processes import Child, Cores

# Below this much play, handing out work costs more than it saves.
_WORTH_SHARING_SECONDS = 0.003


class _Progress(ctypes.Structure):
    """Of one run's batch."""

    _fields_ = (("episodes_started", ctypes.c_int64), ("steps_finished", ctypes.c_int64))


def episode_queue(request: Request, run: int, shared: Any = None) -> NextEpisode:
    """Each process takes the next unplayed episode. Who plays one makes no difference to it."""
    size = int(request.sizes[run])
    progress = shared.get_obj() if shared else _Progress()
    lock = shared.get_lock() if shared else contextlib.nullcontext()

    def next_episode(finished_steps: int) -> int | None:
        with lock:
            progress.steps_finished += finished_steps
            if (progress.steps_finished if request.by_steps else progress.episodes_started) >= size:
                return None
            progress.episodes_started += 1
            return progress.episodes_started - 1

    return next_episode


class Workers:
    """They start when a batch is first worth sharing, and this process plays beside them."""

    def __init__(self, runs: list[Settings], player: GymPlayer, cores: Cores) -> None:
        self._runs, self._player, self._cores = runs, player, cores
        self._children: list[Child] = []
        self._progress: Any = None
        self._most = cores.count - 1 if cores.start_method else 0
        self._seconds_of_play = _WORTH_SHARING_SECONDS * self._most

    def play(self, instance: Instance, request: Request, run: int, policy: State) -> Batch:
        size, worth = int(request.sizes[run]), int(self._seconds_of_play / _WORTH_SHARING_SECONDS)
        children = self._start(min(self._most, size - 1, worth))
        if children:
            self._progress.episodes_started = self._progress.steps_finished = 0
        queue = episode_queue(request, run, self._progress if children else None)
        began = time.perf_counter()
        try:
            for child in children:
                child.pipe.send((request, run, policy))
            replies = [
                self._player.play(instance, request, run, policy, queue),
                *map(_reply, children),
            ]
        except BaseException:  # the others may be stuck in an episode
            while self._children:
                self._children.pop().kill()
            raise
        self._seconds_of_play = (time.perf_counter() - began) * len(replies)
        if not children:
            return replies[0][1]
        order = np.argsort([index for indices, _ in replies for index in indices])
        batch = join([part for _, part in replies], np.array([len(order)]))
        if request.by_steps:
            return just_enough(batch, order, np.array([size]))
        return batch.select(order, batch.counts)

    def _start(self, count: int) -> list[Child]:
        while len(self._children) < count:
            self._progress = self._progress or self._cores.context.Value(_Progress)
            arguments = self._runs, self._player.sampler, self._progress
            self._children.append(Child(self._cores, _serve, *arguments))
        return self._children[:count]

    def close(self) -> None:
        for child in self._children:
            child.dismiss()


def _reply(child: Child) -> tuple[list[int], Batch]:
    # A dead worker's own children can keep its pipe open, so waiting for its end is not enough.
    while not child.pipe.poll(0.2) and child.process.is_alive():
        pass
    reply: Any = UsageError("A process that was stepping the environment died.")
    with contextlib.suppress(EOFError, ConnectionResetError):
        reply = child.pipe.recv() if child.pipe.poll() else reply
    if isinstance(reply, Exception):
        raise reply
    return reply


def _serve(pipe: Connection, runs: list[Settings], sampler: Sampler, progress: Any) -> None:
    env = inspect_env(runs[0].env)
    with (
        repeatable_numerics(runs[0].uses_torch),
        notices_to(lambda _: None),  # its parent says the same
        contextlib.ExitStack() as stack,
    ):
        player = GymPlayer(runs[0], env, sampler)
        instance_of = functools.cache(
            lambda run: stack.enter_context(contextlib.closing(Instance(runs[run], env)))
        )
        for request, run, policy in iter(pipe.recv, None):
            reply: Any
            try:
                queue = episode_queue(request, run, progress)
                reply = player.play(instance_of(run), request, run, policy, queue)
            except UsageError as error:
                reply = error
            except (Exception, SystemExit) as error:
                reply = RuntimeError(f"{type(error).__name__}: {error}")
                reply.add_note(f"Raised in a worker process:\n{traceback.format_exc()}")
            pipe.send(reply)
