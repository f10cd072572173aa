"""A process's share of a Gymnasium environment's episodes. Who plays one makes no difference to it."""

import abc
import ctypes
import functools
import sys
import threading
from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np

from pgrun.config.schema import Settings
from pgrun.envs.catalogue import EnvFacts
from pgrun.envs.instance import Instance
from pgrun.kernels.each import Layout, take
from pgrun.kernels.link import kernel
from pgrun.kernels.randomness import REPLAY, TRAINING
from pgrun.plugins.generators import saved_globals
from pgrun.policy.distribution import Sampler
from pgrun.policy.network import Act
from pgrun.policy.policy import Backend, Policy
from pgrun.rollout.base import Request, episode_keys
from pgrun.rollout.batch import Batch, empty_batch, on_own_pages
from pgrun.rollout.gym_episode import Episode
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
        self._counts = shared.get_obj() if shared else QueueCounts(needed=sys.maxsize)
        self._lock = shared.get_lock() if shared else threading.Lock()
        self._latest = range(0)
        # Only then can another process finish the batch while this one is in an episode.
        self.is_overtaken = self._is_overtaken if shared and request.by_steps else None

    def take(self, finished_steps: int) -> range:
        """The next episodes, given the steps in the latest. Empty once there are enough."""
        with self._lock:
            counts = self._counts
            counts.steps_finished += finished_steps
            counts.after_finished = max(counts.after_finished, self._latest.stop)
            if (counts.steps_finished if self._by_steps else counts.started) >= self._size:
                counts.needed = min(counts.needed, counts.after_finished)
                return range(0)
            first = counts.started
            counts.started = min(first + self._width(first), self._size)
            self._latest = range(first, counts.started)
            return self._latest

    def _is_overtaken(self) -> bool:
        """Whether earlier episodes already have enough steps, so that the latest may be cut short."""
        return self._latest.start >= self._counts.needed


# The instance for each of the episodes that are played together.
Instances = Callable[[int], Instance]

_MOST_ON_A_CPU, _MOST_ON_A_GPU = 16, 64
_KEYS_AT_ONCE = 64


@kernel
def _write_keys(request: Request, run: int, first: int, keys: np.ndarray) -> None:
    for index in range(len(keys)):
        keys[index, 0], keys[index, 1] = episode_keys(request, run, first + index)


class _Keys(dict[int, list[int]]):
    """Of a run's episodes, by index. A call for each would cost more than a short episode."""

    def __init__(self, request: Request, run: int) -> None:
        self._of, self._count = (request, run), min(request.sizes[run], _KEYS_AT_ONCE)

    def __missing__(self, index: int) -> list[int]:
        _write_keys(*self._of, index, keys := np.empty((self._count, 2), np.uint64))
        self.clear()
        self.update(enumerate(keys.tolist(), index))
        return self[index]


def _follow_each_other(env: EnvFacts, request: Request) -> bool:
    """Whether a batch's episodes are only ever played in order."""
    return not env.is_stateless and request.purpose == TRAINING and request.group_size == 1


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
        self, instances: Instances, request: Request, run: int, state: State, queue: EpisodeQueue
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
    def _episode(self) -> Episode:
        return Episode(self.env, self.sampler, empty_batch(self.env, 1, 1), self.policy.compiled())

    def play(
        self, instances: Instances, request: Request, run: int, state: State, queue: EpisodeQueue
    ) -> list[Played]:
        self.policy.load_state(state)
        episode, is_overtaken, indices = self._episode, queue.is_overtaken, list[int]()
        steps = length = 0
        instance, keys, follows = (
            instances(0),
            _Keys(request, run),
            _follow_each_other(self.env, request),
        )
        while chosen := queue.take(length):
            episode.reset(instance, keys[chosen[0]], len(indices), steps, follows and steps > 0)
            while episode.step():
                if is_overtaken and is_overtaken():
                    episode.abandon()
                    break
            indices += chosen
            steps += (length := len(episode.rewards))
        return [Played(indices, take(episode.buffer, np.arange(steps), np.arange(len(indices))))]


class LockstepPlayer(GymPlayer):
    """A call of torch is slow, so each one serves several episodes, on an instance each."""

    def __init__(self, policy: Policy, env: EnvFacts, sampler: Sampler) -> None:
        super().__init__(policy, env, sampler)
        self._room = env, 1, 1, policy.network.feature_size, policy.stored_dtype
        self._episodes: list[Episode] = []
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
        self, instances: Instances, request: Request, run: int, state: State, queue: EpisodeQueue
    ) -> list[Played]:
        self.policy.load_state(state)
        act, played, steps, keys = self.policy.frozen(), [], 0, _Keys(request, run)
        if request.purpose == REPLAY:  # which compares episodes to the bit
            act = functools.partial(self._row_by_row, act)
        while chosen := queue.take(steps):
            while len(self._episodes) < len(chosen):
                self._episodes.append(Episode(self.env, self.sampler, empty_batch(*self._room)))
            follows, steps = _follow_each_other(self.env, request) and steps > 0, 0
            self._play_together(act, instances, [keys[index] for index in chosen], follows, queue)
            for index, episode in zip(chosen, self._episodes, strict=False):
                batch = take(episode.buffer, np.arange(len(episode.rewards)), np.arange(1))
                played.append(Played([index], on_own_pages(batch)))
                steps += len(episode.rewards)
        if self.policy.defers:  # learning needs the room that these buffers take
            for episode in self._episodes:
                episode.write_into(empty_batch(*self._room))
        return played

    def _play_together(
        self,
        act: Act,
        instances: Instances,
        keys: list[list[int]],
        follows: bool,
        queue: EpisodeQueue,
    ) -> None:
        going, put_back = self._episodes[: len(keys)], {}
        keeps_apart = self.separates_generators and len(going) > 1
        for slot, episode in enumerate(going):
            episode.reset(instances(slot), keys[slot], follows=follows)
            put_back[episode] = saved_globals() if keeps_apart else None

        def step(episode: Episode) -> bool:
            if not (restore := put_back[episode]):
                return episode.step()
            restore()  # the global generators, as this episode left them
            continues = episode.step()
            put_back[episode] = saved_globals()
            return continues

        memory = np.zeros((len(going), self.policy.network.feature_size), np.float32)
        while going:
            t = going[0].row
            seen = np.array([episode.buffer.observations[t] for episode in going], np.float32)
            outputs, memory = act(seen, self._layout(len(going)), memory)
            for at, episode in enumerate(going):
                episode.buffer.outputs[t], episode.buffer.features[t] = outputs[at], memory[at]
            still = [at for at, episode in enumerate(going) if step(episode)]
            if len(still) < len(going):
                going, memory = [going[at] for at in still], memory[still]
            if queue.is_overtaken and queue.is_overtaken():
                while going:
                    going.pop().abandon()

    def _row_by_row(
        self, act: Act, seen: np.ndarray, layout: Layout, memory: np.ndarray
    ) -> tuple[np.ndarray, np.ndarray]:
        rows = [act(seen[[row]], self._layout(1), memory[[row]]) for row in range(len(seen))]
        outputs, features = map(np.concatenate, zip(*rows, strict=True))
        return outputs, features
