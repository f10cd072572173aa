"""Worker processes that share a run's episodes of a stateless Gymnasium environment."""

import contextlib
import functools
import time
from multiprocessing.connection import Connection
from typing import Any

import numpy as np

from pgrun.config.schema import Settings
from pgrun.envs.catalogue import inspect_env
from pgrun.envs.instance import Instance
from pgrun.messages import UsageError, called
from pgrun.plugins.generators import repeatable_numerics
from pgrun.policy.distribution import Sampler
from pgrun.rollout.base import Request
from pgrun.rollout.batch import Batch, join, on_own_pages
from pgrun.rollout.gym_player import (
    EpisodeQueue,
    GymPlayer,
    Instances,
    Played,
    QueueCounts,
    make_player,
)
from pgrun.state import State
from pgrun.system.processes import Child, Cores, portable

# Below this much play, handing out work costs more than it saves.
_WORTH_SHARING_SECONDS = 0.003


def _play_share(
    player: GymPlayer,
    instances: Instances,
    counts: Any,
    request: Request,
    run: int,
    state: State,
) -> list[Played]:
    queue = EpisodeQueue(request, run, functools.partial(player.width, request, run), counts)
    return player.play(instances, request, run, state, queue)


def in_order(parts: list[Played], steps: int | None = None) -> Batch:
    """The episodes by index, or only the first that have `steps` in all. It uses up `parts`."""
    if len(parts) == 1:  # one process played them all, so in order and no more than were needed
        return join([parts[0].batch], np.array([len(parts[0].indices)]))
    lengths = np.concatenate([part.batch.lengths for part in parts])
    lengths = lengths[np.argsort([index for part in parts for index in part.indices])]
    count = int(np.searchsorted(lengths.cumsum(), steps)) + 1 if steps else len(lengths)
    parts[:] = sorted(
        (p for p in parts if p.indices and p.indices[0] < count), key=lambda p: p.indices
    )
    indices, batches = [i for part in parts for i in part.indices], [part.batch for part in parts]
    parts.clear()
    batch = join(batches, np.array([count]))
    is_ready = indices == [*range(count)]
    return batch if is_ready else batch.select(np.argsort(indices)[:count], batch.counts)


class Workers:
    """They start when a batch is first worth sharing, and this process plays beside them."""

    def __init__(self, runs: list[Settings], player: GymPlayer, cores: Cores) -> None:
        self._runs, self._player, self._cores = runs, player, cores
        self._children: list[Child] = []
        self._counts: Any = None
        self._most = cores.count - 1 if cores.start_method else 0
        self._seconds_of_play = _WORTH_SHARING_SECONDS * self._most

    def play(self, instances: Instances, request: Request, run: int, state: State) -> Batch:
        size, worth = int(request.sizes[run]), int(self._seconds_of_play / _WORTH_SHARING_SECONDS)
        groups = -(-size // self._player.width(request, run, 0))
        children = self._start(min(self._most, groups - 1, worth))
        if children:
            self._counts.get_obj().restart()
        counts, began = self._counts if children else None, time.perf_counter()
        try:
            for child in children:
                child.pipe.send((request, run, state))
            parts = _play_share(self._player, instances, counts, request, run, state)
            for child in children:
                parts += iter(functools.partial(_reply, child), None)
        except BaseException:  # the others may be stuck in an episode
            while self._children:
                self._children.pop().kill()
            raise
        self._seconds_of_play = (time.perf_counter() - began) * (len(children) + 1)
        return in_order(parts, size if request.by_steps else None)

    def _start(self, count: int) -> list[Child]:
        while len(self._children) < count:
            self._counts = self._counts or self._cores.context.Value(QueueCounts)
            arguments = (
                self._runs,
                self._player.sampler,
                self._player.separates_generators,
                self._counts,
            )
            self._children.append(Child(self._cores, _serve, *arguments))
        return self._children[:count]

    def close(self) -> None:
        for child in self._children:
            child.dismiss()


def _reply(child: Child) -> Played | None:
    try:
        reply = child.receive()
    except EOFError:
        raise UsageError(
            "A process that was stepping the environment died. To debug it, add cores=1."
        ) from None
    if isinstance(reply, Exception):
        raise reply
    return reply and reply._replace(batch=on_own_pages(reply.batch))


def _serve(
    pipe: Connection,
    runs: list[Settings],
    sampler: Sampler,
    separates_generators: bool,
    counts: Any,
) -> None:
    env = inspect_env(runs[0].env)
    with (
        repeatable_numerics(runs[0].uses_torch),
        called(take_notice=lambda _: None),  # its parent says the same
        contextlib.ExitStack() as stack,
    ):
        player = make_player(runs[0], env, sampler)
        player.separates_generators = separates_generators
        instance_of = functools.cache(
            lambda run, _: stack.enter_context(contextlib.closing(Instance(runs[run], env)))
        )
        for request, run, state in iter(pipe.recv, None):
            try:
                parts = _play_share(
                    player, functools.partial(instance_of, run), counts, request, run, state
                )
            except (Exception, SystemExit) as error:
                pipe.send(portable(error))
            else:
                while parts:  # one by one, since sending makes a copy
                    pipe.send(parts.pop())
                pipe.send(None)
