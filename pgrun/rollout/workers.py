"""Share one batch's Gymnasium episodes between this process and helper processes."""

import time
import traceback
from collections.abc import Iterator, Sequence
from multiprocessing.connection import Connection
from typing import Any

import numpy as np
import torch

from pgrun.config.schema import Settings
from pgrun.envs.catalogue import EnvFacts, inspect_env
from pgrun.errors import UsageError
from pgrun.kernels.threads import Threads
from pgrun.policy.policy import Policy
from pgrun.rollout.batch import Batch
from pgrun.rollout.gym_episodes import GymRollout
from pgrun.system.processes import Child, Cores

# Below this much play, handing out work costs more than it saves.
_WORTH_SHARING_SECONDS = 0.003


class ParallelGymRollout(GymRollout):
    """Each process takes the next unplayed episode. Who plays one makes no difference to it."""

    def __init__(
        self, policy: Policy, env: EnvFacts, runs: Sequence[Settings], cores: Cores, greedy: bool
    ) -> None:
        super().__init__(policy, env, runs[0].env, greedy)
        self._runs, self._cores, self._greedy = runs, cores, greedy
        self._next_row = cores.context.Value("q")
        self._helpers: list[Child] = []
        self._episode_seconds = _WORTH_SHARING_SECONDS

    def play(self, schedule: np.ndarray, purpose: int) -> Batch:
        wanted = min(
            self._cores.count,
            len(schedule),
            1 + int(len(schedule) * self._episode_seconds / _WORTH_SHARING_SECONDS),
        )
        while len(self._helpers) < wanted - 1:
            helper = Child(self._cores, _help, self._runs, self._greedy, self._next_row)
            self._helpers.append(helper)
        helpers = self._helpers[: wanted - 1]

        self._next_row.value = 0
        if helpers:
            state = {name: value.cpu().numpy() for name, value in self.policy.state().items()}
            for helper in helpers:
                helper.pipe.send((state, schedule, purpose))
        began = time.perf_counter()
        played = self.play_rows(schedule, purpose, _claims(self._next_row, len(schedule)))
        if played:
            self._episode_seconds = (time.perf_counter() - began) / len(played)
        for helper in helpers:
            try:
                reply = helper.pipe.recv()
            except (EOFError, ConnectionResetError):
                raise RuntimeError("A process that was stepping the environment died.") from None
            if isinstance(reply, Exception):
                raise reply
            played |= reply
        return self.assemble([played[row] for row in range(len(schedule))])

    def close(self) -> None:
        for helper in self._helpers:
            helper.dismiss()
        super().close()


def _claims(next_row: Any, count: int) -> Iterator[int]:
    while True:
        with next_row.get_lock():
            row = next_row.value
            next_row.value += 1
        if row >= count:
            return
        yield row


def _help(pipe: Connection, runs: Sequence[Settings], greedy: bool, next_row: Any) -> None:
    env = inspect_env(runs[0].env)
    policy = Policy(runs, env.observation_shape, env.actions, torch.device("cpu"), Threads())
    player = GymRollout(policy, env, runs[0].env, greedy)
    for state, schedule, purpose in iter(pipe.recv, None):
        policy.load_state({name: torch.from_numpy(value) for name, value in state.items()})
        reply: Any
        try:
            reply = player.play_rows(schedule, purpose, _claims(next_row, len(schedule)))
        except UsageError as error:
            reply = error
        except Exception as error:
            reply = RuntimeError(f"{type(error).__name__}: {error}")
            reply.add_note(f"Raised in a helper process:\n{traceback.format_exc()}")
        pipe.send(reply)
    player.close()
