"""What a rollout is asked for, and what both kinds have in common."""

import abc
import sys
from typing import NamedTuple

import numpy as np

from pgrun.config.schema import ENDLESS_STEPS, Settings
from pgrun.envs.catalogue import EnvFacts
from pgrun.kernels.randomness import stream_key
from pgrun.messages import UsageError
from pgrun.policy.distribution import Sampler
from pgrun.policy.policy import Policy
from pgrun.rollout.batch import Batch
from pgrun.state import State


class Request(NamedTuple):
    """Consecutive episodes for each run. The arrays are contiguous int64 [runs]."""

    purpose: int  # of their random streams
    seeds: np.ndarray
    first: np.ndarray  # the number of each run's first episode
    sizes: np.ndarray  # how many episodes, or with `by_steps`, the fewest that have so many steps
    by_steps: bool = False
    group_size: int = 1  # how many consecutive episodes share a start

    @classmethod
    def for_one_run(cls, purpose: int, seed: int, first: int, episodes: int) -> "Request":
        return cls(purpose, np.array([seed]), np.array([first]), np.array([episodes]))


def episodes_per_start(settings: Settings) -> int:
    """The `group_size` of a run's requests."""
    return (settings.group_size or sys.maxsize) if settings.shared_start else 1


def episode_keys(request: Request, run: int, index: int) -> tuple[np.uint64, np.uint64]:
    """The random streams of the environment and of the actions, for a run's episode in this batch."""
    seed, number = request.seeds[run], request.first[run] + index
    start = number - index % request.group_size
    return stream_key(seed, request.purpose, start), stream_key(seed, request.purpose + 1, number)


class Rollout(abc.ABC):
    parameters: np.ndarray  # of compiled dynamics: a record for each run

    def __init__(self, policy: Policy, env: EnvFacts, greedy: bool = False) -> None:
        self.policy, self.env = policy, env
        self.sampler = Sampler(policy.actions.options, policy.actions.mapping, bool(greedy))

    @abc.abstractmethod
    def play(self, request: Request) -> Batch:
        """Play each episode to its end."""

    def start_in(self, saved: np.ndarray | None) -> None:
        """Call before playing, with what a checkpoint holds of one run's environment."""
        self.load_state({} if saved is None else {"state": saved[None]})

    def accept_batch(self) -> None:  # noqa: B027
        """What has been played so far counts, so a checkpoint must go on from here."""

    def state(self) -> State:
        return {}

    def load_state(self, state: State) -> None:  # noqa: B027
        pass

    def close(self) -> None:  # noqa: B027
        pass


def endless_episode() -> UsageError:
    return UsageError(
        f"An episode passed {ENDLESS_STEPS:,} steps without ending. Set env.max_episode_steps."
    )
