"""Rollouts of a Gymnasium environment: which instance plays which episodes.

An environment may hold state, such as its place in a data set. Unless it is known or said not to,
one instance plays a run's training episodes in order, and any others get an instance of their own.
"""

import contextlib
from collections.abc import Sequence

import numpy as np

from pgrun.config.schema import Settings
from pgrun.envs.catalogue import EnvFacts
from pgrun.envs.instance import Instance
from pgrun.errors import UsageError
from pgrun.kernels.randomness import EVALUATION, REPLAY
from pgrun.policy.policy import Policy
from pgrun.rollout.base import Request, Rollout
from pgrun.rollout.batch import Batch, join
from pgrun.rollout.gym_player import GymPlayer
from pgrun.rollout.workers import Workers, episode_queue
from pgrun.state import State
from pgrun.system.processes import Cores


class GymRollout(Rollout):
    def __init__(
        self, runs: Sequence[Settings], policy: Policy, env: EnvFacts, cores: Cores, greedy: bool
    ) -> None:
        super().__init__(policy, env, greedy)
        self._runs, self._player = runs, GymPlayer(runs[0], env, self.sampler)
        self._workers = Workers(list(runs), self._player, cores if env.is_stateless else Cores())
        self._instances: dict[int, Instance] = {}
        self._saved: np.ndarray | None = None  # a stateful environment's run trains alone
        if runs[0].env.stateless and not env.is_gymnasiums:
            self._check_replay()

    def _instance(self, run: int) -> Instance:
        if run not in self._instances:
            self._instances[run] = Instance(self._runs[run], self.env)
        return self._instances[run]

    def _policy_of(self, run: int, state: State) -> State:
        return {name: rows[run : run + 1] for name, rows in state.items()}

    def play(self, request: Request) -> Batch:
        state, parts, counts = self.policy.state(), [], np.zeros_like(request.sizes)
        for run in request.sizes.nonzero()[0].tolist():
            policy = self._policy_of(run, state)
            if request.purpose == EVALUATION and not self.env.is_stateless:
                parts.append(self._play_apart(request, run, policy))
            else:
                parts.append(self._workers.play(self._instance(run), request, run, policy))
            counts[run] = len(parts[-1].lengths)
        return join(parts, counts)

    def _play_apart(self, request: Request, run: int, policy: State) -> Batch:
        with contextlib.closing(Instance(self._runs[run], self.env)) as instance:
            if self._saved is not None:
                instance.load_state(self._saved, only_wrappers=True)
            return self._player.play(instance, request, run, policy, episode_queue(request, run))[1]

    def _check_replay(self) -> None:
        """An episode must be the same after another one as it is on a new instance."""
        seed, policy = self._runs[0].seed, self._policy_of(0, self.policy.state())
        both = self._play_apart(Request.for_one_run(REPLAY, seed, 0, 2), 0, policy)
        again = self._play_apart(Request.for_one_run(REPLAY, seed, 1, 1), 0, policy)
        for name in ("observations", "rewards"):
            if getattr(both, name)[both.lengths[0] :].tobytes() != getattr(again, name).tobytes():
                raise UsageError(
                    f"env.stateless=true, but an episode that was played again with the same seed "
                    f"had other {name}. Remove that setting."
                )

    def accept_batch(self) -> None:
        if not self.env.is_stateless:
            self._saved = self._instance(0).state()

    def state(self) -> State:
        return {} if self._saved is None else {"state": self._saved[None]}

    def load_state(self, state: State) -> None:
        if not self.env.is_stateless:
            self._saved = state["state"][0] if state else None
            self._instance(0).resume(self._saved)

    def load_wrappers(self, state: State) -> None:
        if "state" in state:
            self._instance(0).load_state(state["state"], only_wrappers=True)

    def close(self) -> None:
        self._workers.close()
        for instance in self._instances.values():
            instance.close()
