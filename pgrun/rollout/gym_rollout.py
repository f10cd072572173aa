"""Rollouts of a Gymnasium environment: which instance plays which episodes.

An environment may hold state, such as its place in a data set. Unless it is known or said not to,
one instance plays a run's training episodes in order, and any others get an instance of their own.
"""

import contextlib
import dataclasses
import functools
from collections.abc import Sequence

import numpy as np

from pgrun.config.schema import Settings
from pgrun.envs.catalogue import EnvFacts
from pgrun.envs.instance import Instance
from pgrun.kernels.randomness import EVALUATION, REPLAY
from pgrun.messages import UsageError
from pgrun.plugins.generators import users_variables_preserved
from pgrun.policy.mlp import CompiledMlp
from pgrun.policy.policy import Policy
from pgrun.rollout.base import Request, Rollout
from pgrun.rollout.batch import Batch, join
from pgrun.rollout.compiled import CompiledRollout, TorchRollout
from pgrun.rollout.gym_player import EpisodeQueue, GymPlayer, LockstepPlayer, make_player
from pgrun.rollout.workers import Workers, in_order
from pgrun.state import State
from pgrun.system.processes import Cores


class GymRollout(Rollout):
    def __init__(
        self, runs: Sequence[Settings], policy: Policy, env: EnvFacts, cores: Cores, greedy: bool
    ) -> None:
        super().__init__(policy, env, greedy)
        self._runs, self._player = runs, make_player(runs[0], env, self.sampler, policy.device)
        is_shared = env.is_stateless and self._player.policy.device == "cpu"
        self._workers = Workers(list(runs), self._player, cores if is_shared else Cores())
        self._instances: dict[tuple[int, int], Instance] = {}
        self._saved: np.ndarray | None = None  # a stateful environment's run trains alone
        if runs[0].env.stateless and not env.is_gymnasium_only:
            check_replay(self._player, runs[0], self._state_of(0, policy.state()))

    def _instance(self, run: int, slot: int = 0) -> Instance:
        if (run, slot) not in self._instances:
            self._instances[run, slot] = Instance(self._runs[run], self.env, self._saved)
        return self._instances[run, slot]

    def _state_of(self, run: int, states: State) -> State:
        return {name: rows[run : run + 1] for name, rows in states.items()}

    def play(self, request: Request) -> Batch:
        states, parts, counts = self.policy.state(), [], np.zeros_like(request.sizes)
        for run in request.sizes.nonzero()[0].tolist():
            state = self._state_of(run, states)
            if request.purpose == EVALUATION and not self.env.is_stateless:
                parts.append(
                    play_apart(self._player, self._runs[run], request, run, state, self._saved)
                )
            else:
                instances = functools.partial(self._instance, run)
                parts.append(self._workers.play(instances, request, run, state))
            counts[run] = len(parts[-1].lengths)
            if request.group_size > 1:
                _check_shared_starts(parts[-1], request.group_size)
        return join(parts, counts)

    def accept_batch(self) -> None:
        if not self.env.is_stateless:
            self._saved = self._instance(0).state()

    def state(self) -> State:
        return {} if self._saved is None else {"state": self._saved[None]}

    def load_state(self, state: State) -> None:
        if not self.env.is_stateless:
            self._saved = state["state"][0] if state else None

    def close(self) -> None:
        self._workers.close()
        for instance in self._instances.values():
            instance.close()


def _check_shared_starts(batch: Batch, group_size: int) -> None:
    starts, episodes = batch.observations[batch.layout.first_steps], np.arange(len(batch.lengths))
    if not np.array_equal(starts, starts[episodes - episodes % group_size], equal_nan=True):
        raise UsageError(
            "shared_start=true, but episodes with the same seed began with different observations. "
            "Have reset choose the start with self.np_random, or set shared_start=false."
        )


_STEPS_SIDE_BY_SIDE = 200


def play_apart(
    player: GymPlayer,
    settings: Settings,
    request: Request,
    run: int,
    state: State,
    saved: np.ndarray | None = None,
    width: int = 1,
) -> Batch:
    with contextlib.ExitStack() as stack:
        stack.enter_context(users_variables_preserved())
        instances = [
            stack.enter_context(contextlib.closing(Instance(settings, player.env, saved)))
            for _ in range(width)
        ]
        queue = EpisodeQueue(request, run, lambda _: width)
        return in_order(player.play(instances.__getitem__, request, run, state, queue))


def check_replay(player: GymPlayer, settings: Settings, state: State) -> None:
    """An episode must be the same after another one, or beside it, as it is on its own.

    Tells `player` if that holds only with the global generators kept apart.
    """
    pair = Request.for_one_run(REPLAY, settings.seed, 0, 2)
    alone = play_apart(player, settings, Request.for_one_run(REPLAY, settings.seed, 1, 1), 0, state)

    def difference(who: GymPlayer, width: int) -> str | None:
        both = play_apart(who, settings, pair, 0, state, width=width)
        for name in ("observations", "rewards"):
            second, first = getattr(both, name)[both.lengths[0] :], getattr(alone, name)
            if second.tobytes() != first[: who.env.max_episode_steps].tobytes():
                return (
                    f"{', while another instance was in use,' * (width > 1)} had different {name}"
                )
        return None

    problem = difference(player, 1)
    if not problem and isinstance(player, LockstepPlayer):
        limit = min(player.env.max_episode_steps or _STEPS_SIDE_BY_SIDE, _STEPS_SIDE_BY_SIDE)
        brief = LockstepPlayer(
            player.policy, dataclasses.replace(player.env, max_episode_steps=limit), player.sampler
        )
        if difference(brief, 2):
            player.separates_generators = brief.separates_generators = True
            problem = difference(brief, 2)
    if problem:
        raise UsageError(
            "env.stateless=true, but an episode that was played again with the same "
            f"seed{problem}. Remove that setting."
        )


def make_rollout(
    runs: Sequence[Settings], policy: Policy, env: EnvFacts, cores: Cores, greedy: bool = False
) -> Rollout:
    if not env.dynamics:
        return GymRollout(runs, policy, env, cores, greedy)
    kind = CompiledRollout if isinstance(policy.network, CompiledMlp) else TorchRollout
    return kind(policy, env, greedy)
