"""Rollouts of compiled dynamics."""

import abc
import functools

import numpy as np

from pgrun.envs.catalogue import EnvFacts
from pgrun.envs.dynamics import Dynamics
from pgrun.kernels.each import Layout, take
from pgrun.kernels.link import Function, kernel, unchecked
from pgrun.policy.mlp import CompiledMlp
from pgrun.policy.policy import Policy
from pgrun.rollout import episode_loop
from pgrun.rollout.base import Request, Rollout, just_enough
from pgrun.rollout.batch import Batch, empty_batch, enlarged, join
from pgrun.rollout.episode_loop import LOCKSTEP_EPISODES, CompiledPolicy, Games

_STEP_COST = 500  # of sampling and physics, in the multiply-adds that `Threads` counts


@functools.cache
def _linked(function: Function, dynamics: Dynamics) -> Function:
    return kernel(function, reset=dynamics.reset, step=dynamics.step, observe=dynamics.observe)


class _Buffers:
    """One thread's games and log, which grow as needed."""

    games: Games

    def __init__(self, env: EnvFacts) -> None:
        self._env, self.log = env, empty_batch(env, 0, 0)
        self._make_games(0, 0)

    def make_room(self, steps: int, episodes: int) -> None:
        self.log = enlarged(self._env, self.log, steps, episodes)
        if episodes > len(self.games.runs):
            self._make_games(len(self.log.rewards), len(self.log.lengths))
        elif steps > len(self.games.order):
            rows = np.resize(self.games.episode_of_row, len(self.log.rewards))
            self.games = self.games._replace(episode_of_row=rows, order=np.empty_like(rows))

    def _make_games(self, steps: int, episodes: int) -> None:
        assert self._env.dynamics
        self.games = Games(
            limit=self._env.max_episode_steps,
            runs=np.empty(episodes, np.int64),
            states=np.empty((episodes, self._env.dynamics.state_size)),
            env_streams=np.empty((episodes, 1), np.uint64),
            action_streams=np.empty((episodes, 1), np.uint64),
            playing=np.empty(episodes, np.int64),
            action=np.empty(self._env.actions.size),
            episode_of_row=np.empty(steps, np.int64),
            order=np.empty(steps, np.int64),
        )

    def batch(self, steps: int, episodes: int) -> Batch:
        return take(self.log, self.games.order[:steps], np.arange(episodes))


class _DynamicsRollout(Rollout):
    def __init__(self, policy: Policy, env: EnvFacts, greedy: bool = False) -> None:
        super().__init__(policy, env, greedy)
        self._expected_length = float(min(env.max_episode_steps, 1000))
        self._none = np.zeros(len(policy.network.parameters), np.int64)

    @abc.abstractmethod
    def _play_episodes(self, request: Request, done: np.ndarray) -> Batch:
        """`request.sizes` episodes for each run, after the `done` that this batch already has."""

    def play(self, request: Request) -> Batch:
        if not request.by_steps:
            return self._play_episodes(request, self._none)
        # Play in rounds, guessing how many episodes are missing.
        done, steps, rounds = self._none, self._none, []
        lengths = np.full(len(done), self._expected_length)
        while (missing := (request.sizes - steps).clip(0)).any():
            counts = np.ceil(0.9 * missing / lengths).astype(np.int64)
            rounds.append(self._play_episodes(request._replace(sizes=counts), done))
            done, steps = done + counts, steps + rounds[-1].layout.steps
            np.divide(steps, done, out=lengths, where=done > 0)
        order = np.argsort(np.concatenate([part.layout.runs for part in rounds]), kind="stable")
        return just_enough(join(rounds, done), order, request.sizes)


class CompiledRollout(_DynamicsRollout):
    """With the compiled MLP, whole episodes are one kernel, and threads share them out."""

    def __init__(self, policy: Policy, env: EnvFacts, greedy: bool = False) -> None:
        super().__init__(policy, env, greedy)
        assert env.dynamics and isinstance(policy.network, CompiledMlp)
        self._network = policy.network
        self._for_threads: dict[int, tuple[_Buffers, CompiledPolicy]] = {}
        (buffers, compiled), none = self._for_thread(0), self._none
        self._play = unchecked(
            _linked(episode_loop.play, env.dynamics), Request(0, none, none, none), none, 0, 0,
            buffers.games, buffers.log, self.sampler, compiled,
        )  # fmt: skip

    def _for_thread(self, thread: int) -> tuple[_Buffers, CompiledPolicy]:
        if thread not in self._for_threads:
            network, normaliser = self._network, self.policy.normaliser
            self._for_threads[thread] = _Buffers(self.env), CompiledPolicy(
                network.for_thread(thread), network.parameters, normaliser.shift, normaliser.scale,
                np.empty((LOCKSTEP_EPISODES, normaliser.size), np.float32),
            )  # fmt: skip
        return self._for_threads[thread]

    def _play_episodes(self, request: Request, done: np.ndarray) -> Batch:
        def job(thread: int, first: int, stop: int) -> Batch:
            (buffers, policy), episodes = self._for_thread(thread), stop - first
            room = int(self._expected_length * episodes)
            while True:
                buffers.make_room(room, episodes)
                games, log = buffers.games, buffers.log
                steps = self._play(request, done, first, stop, games, log, self.sampler, policy)
                if steps >= 0:
                    return buffers.batch(steps, episodes)
                room = len(log.rewards) + 1  # playing them again gives the same episodes

        episodes = sum(request.sizes.tolist())
        work = self._expected_length * episodes * (self._network.step_cost + _STEP_COST)
        batch = join(self._network.threads.share(job, episodes, work), request.sizes)
        self._expected_length = len(batch.rewards) / episodes
        return batch


class TorchRollout(_DynamicsRollout):
    """A torch network acts on all episodes at once, with a kernel between its calls.

    torch rounds by the size of the batch, so nothing here may depend on earlier batches.
    """

    def _play_episodes(self, request: Request, done: np.ndarray) -> Batch:
        start, look, act, sort_steps = (
            _linked(getattr(episode_loop, name), self.env.dynamics)
            for name in ("start", "look", "act", "sort_steps")
        )
        forward, buffers = self.policy.frozen(), _Buffers(self.env)
        episodes = count = int(request.sizes.sum())
        buffers.make_room(0, episodes)
        start(request, done, 0, episodes, buffers.games, buffers.log)
        row = t = 0
        while count:
            buffers.make_room(row + count, episodes)
            games, log, rows = buffers.games, buffers.log, slice(row, row + count)
            playing = games.playing[:count]
            look(games, playing, log.observations[rows])
            layout = Layout.of_runs(np.bincount(games.runs[playing], minlength=len(done)))
            log.outputs[rows] = forward(log.observations[rows], layout)
            row, t, count = row + count, t + 1, act(self.sampler, games, playing, t, log, row)
        sort_steps(buffers.games, buffers.log, episodes)
        return buffers.batch(row, episodes)._replace(counts=request.sizes)
