"""A process's share of a Gymnasium environment's episodes. Who plays one makes no difference to it."""

import abc
import contextlib
import ctypes
import functools
import sys
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import numpy as np

from pgrun.config.schema import Settings
from pgrun.envs.catalogue import EnvFacts
from pgrun.envs.instance import Instance
from pgrun.kernels.each import Layout, take
from pgrun.kernels.link import kernel
from pgrun.kernels.randomness import REPLAY
from pgrun.plugins.generators import with_own_generators
from pgrun.policy.distribution import Sampler
from pgrun.policy.network import Act
from pgrun.policy.policy import Backend, Policy
from pgrun.rollout.base import Request, episode_keys
from pgrun.rollout.batch import Batch, empty_batch, on_own_pages
from pgrun.rollout.gym_episode import EpisodeWriter
from pgrun.state import State


class QueueCounts(ctypes.Structure):
    """Of one run's batch. Episodes count from 0."""

    _fields_ = tuple(
        (name, ctypes.c_int64) for name in ("started", "steps_finished", "after_finished", "needed")
    )

    def restart(self) -> None:
        self.started = self.steps_finished = self.after_finished = 0
        self.needed = sys.maxsize  # no later episode can be part of the batch


class EpisodeQueue:
    """`width(index)` is how many to hand out at once. `shared` is a multiprocessing Value of QueueCounts."""

    def __init__(
        self,
        request: Request,
        run: int,
        width: Callable[[int], int] = lambda _: 1,
        shared: Any = None,
    ) -> None:
        self._size, self._by_steps, self._width = int(request.sizes[run]), request.by_steps, width
        self._progress = shared.get_obj() if shared else QueueCounts(needed=sys.maxsize)
        self._lock = shared.get_lock() if shared else contextlib.nullcontext()
        self._latest = range(0)
        # Only then can another process finish the batch while this one is in an episode.
        self.is_overtaken = self._is_overtaken if shared and request.by_steps else None

    def take(self, finished_steps: int) -> range:
        """The next episodes, given the steps in the latest. Empty once there are enough."""
        with self._lock:
            progress = self._progress
            progress.steps_finished += finished_steps
            progress.after_finished = max(progress.after_finished, self._latest.stop)
            if (progress.steps_finished if self._by_steps else progress.started) >= self._size:
                progress.needed = min(progress.needed, progress.after_finished)
                return range(0)
            first = progress.started
            progress.started = min(first + self._width(first), self._size)
            self._latest = range(first, progress.started)
            return self._latest

    def _is_overtaken(self) -> bool:
        """Whether earlier episodes already have enough steps, so that the latest may be cut short."""
        return self._latest.start >= self._progress.needed


# The instance for each of the episodes that are played together.
Instances = Callable[[int], Instance]

_MOST_ON_A_CPU, _MOST_ON_A_GPU = 16, 64
_episode_keys = kernel(episode_keys)


class Played(NamedTuple):
    indices: list[int]  # of its episodes in the whole batch
    batch: Batch


class GymPlayer(abc.ABC):
    # Whether episodes that are played together need the global generators kept apart, which is slow.
    separates_generators = False

    def __init__(self, policy: Policy, env: EnvFacts, sampler: Sampler) -> None:
        self.policy, self.env, self.sampler = policy, env, sampler

    def width(self, request: Request, run: int, index: int) -> int:
        """How many episodes are played together, from this one on."""
        return 1

    @abc.abstractmethod
    def play(
        self, instances: Instances, request: Request, run: int, policy: State, queue: EpisodeQueue
    ) -> list[Played]: ...


def make_player(
    settings: Settings, env: EnvFacts, sampler: Sampler, device: str = "cpu"
) -> GymPlayer:
    """The built-in MLP acts on the CPU even if it learns on a GPU, which spares two copies a step."""
    if settings.net.compiled and not settings.net.is_module:
        return CompiledPlayer(Policy([settings], env, Backend(settings)), env, sampler)
    return LockstepPlayer(Policy([settings], env, Backend(settings, device)), env, sampler)


class CompiledPlayer(GymPlayer):
    """The compiled MLP is so quick that episodes may as well come one after another."""

    @functools.cached_property
    def _writer(self) -> EpisodeWriter:
        return EpisodeWriter(
            self.env, self.sampler, empty_batch(self.env, 1, 1), self.policy.compiled()
        )

    def play(
        self, instances: Instances, request: Request, run: int, policy: State, queue: EpisodeQueue
    ) -> list[Played]:
        self.policy.load_state(policy)
        writer, indices, steps, length = self._writer, list[int](), 0, 0
        while chosen := queue.take(length):
            keys = _episode_keys(request, run, chosen[0])
            next(writer.play(instances(0), keys, queue.is_overtaken, len(indices), steps), None)
            length = int(writer.buffer.lengths[len(indices)])
            indices += chosen
            steps += length
        return [Played(indices, take(writer.buffer, np.arange(steps), np.arange(len(indices))))]


class LockstepPlayer(GymPlayer):
    """A call of torch is slow, so each one serves several episodes, on an instance each."""

    def __init__(self, policy: Policy, env: EnvFacts, sampler: Sampler) -> None:
        super().__init__(policy, env, sampler)
        self._room = env, 1, 1, policy.network.feature_size, policy.stored_dtype
        self._writer = functools.cache(
            lambda _: EpisodeWriter(env, sampler, empty_batch(*self._room))
        )
        self._layout = functools.cache(Layout.of_steps)

    def width(self, request: Request, run: int, index: int) -> int:
        """About √N of N episodes, which leaves about √N groups for the cores to share.

        torch rounds by the size of its batch, so the number of cores must play no part here.
        """
        if not self.env.is_stateless:
            return 1
        size = int(request.sizes[run])
        episodes = max(-(-size // self.env.likely_length), index) if request.by_steps else size
        if self.policy.device != "cpu":  # where no other process takes a share
            return min(episodes, _MOST_ON_A_GPU)
        return min(2 ** (((episodes - 1).bit_length() + 1) // 2), _MOST_ON_A_CPU)

    def play(
        self, instances: Instances, request: Request, run: int, policy: State, queue: EpisodeQueue
    ) -> list[Played]:
        self.policy.load_state(policy)
        act, played, steps = self.policy.frozen(), [], 0
        if request.purpose == REPLAY:  # which compares episodes to the bit
            act = functools.partial(self._row_by_row, act)
        while chosen := queue.take(steps):
            writers, steps = [self._writer(slot) for slot in range(len(chosen))], 0
            episodes = [
                writer.play(
                    instances(slot), _episode_keys(request, run, chosen[slot]), queue.is_overtaken
                )
                for slot, writer in enumerate(writers)
            ]
            if len(episodes) > 1 and self.separates_generators:
                episodes = [*map(with_own_generators, episodes)]
            self._play_together(act, [*zip(writers, episodes, strict=True)])
            for index, writer in zip(chosen, writers, strict=True):
                rows = np.arange(writer.buffer.lengths[0])
                played.append(
                    Played([index], on_own_pages(take(writer.buffer, rows, np.arange(1))))
                )
                steps += len(rows)
        if self.policy.defers:  # learning needs the room that these buffers take
            for slot in range(self._writer.cache_info().currsize):
                self._writer(slot).write_into(empty_batch(*self._room))
        return played

    def _play_together(self, act: Act, going: list[tuple[EpisodeWriter, Iterator[int]]]) -> None:
        memory, t = np.zeros((len(going), self.policy.network.feature_size), np.float32), 0
        while still := [at for at, (_, steps) in enumerate(going) if next(steps, None) is not None]:
            if len(still) < len(going):
                going, memory = [going[at] for at in still], memory[still]
            seen = np.array([writer.buffer.observations[t] for writer, _ in going], np.float32)
            outputs, memory = act(seen, self._layout(len(going)), memory)
            for at, (writer, _) in enumerate(going):
                writer.buffer.outputs[t], writer.buffer.features[t] = outputs[at], memory[at]
            t += 1

    def _row_by_row(
        self, act: Act, seen: np.ndarray, layout: Layout, memory: np.ndarray
    ) -> tuple[np.ndarray, np.ndarray]:
        rows = [act(seen[[row]], self._layout(1), memory[[row]]) for row in range(len(seen))]
        outputs, features = map(np.concatenate, zip(*rows, strict=True))
        return outputs, features
