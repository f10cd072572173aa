"""Rollouts of compiled dynamics."""

import abc
import functools

import numpy as np

from pgrun.config.schema import ENDLESS_STEPS
from pgrun.envs.adapted import adapt
from pgrun.envs.catalogue import EnvFacts
from pgrun.envs.masks import UNUSED_MASK
from pgrun.kernels.each import Layout, take
from pgrun.kernels.link import Function, kernel, unchecked
from pgrun.policy.mlp import CompiledMlp
from pgrun.policy.policy import Policy
from pgrun.rollout.base import Request, Rollout, endless_episode
from pgrun.rollout.batch import Batch, empty_batch, enlarged, join
from pgrun.rollout.episode_loop import (
    ENDLESS,
    LOG_IS_FULL,
    Games,
    act,
    look,
    play,
    sort_steps,
    start,
)
from pgrun.system.notices import notify

_STEP_COST = 500  # of sampling and physics, in the multiply-adds that `Threads` counts


class _Buffers:
    """One thread's games and log, which grow as needed."""

    def __init__(self, env: EnvFacts, parameters: np.ndarray, features: int = 0) -> None:
        assert env.dynamics
        self._env, self._parameters, self.log = env, parameters, empty_batch(env, 0, 0, features)
        self._state_size = env.dynamics.state_size
        self._logged = [env.dynamics.logged[key] for key in env.info_keys]
        self.games = self._new_games(np.empty(0, np.int64))

    def make_room(self, steps: int, episodes: int) -> None:
        """Games in progress survive more steps, but not more episodes."""
        if (log := enlarged(self._env, self.log, steps, episodes)) is not self.log:
            self.log, rows = log, np.resize(self.games.episode_of_row, len(log.rewards))
            games = self._new_games(rows) if episodes > len(self.games.runs) else self.games
            self.games = games._replace(episode_of_row=rows, order=np.empty_like(rows))

    def _new_games(self, rows: np.ndarray) -> Games:
        episodes = len(self.log.lengths)
        runs, playing = np.empty((2, episodes), np.int64)
        env_streams, action_streams = np.empty((2, episodes, 1), np.uint64)
        states = np.empty((episodes, self._state_size))
        limit, action = self._env.max_episode_steps or 0, np.empty(self._env.actions.size)
        return Games(
            limit,
            self._parameters,
            runs,
            states,
            env_streams,
            action_streams,
            playing,
            action,
            rows,
            rows,
        )

    def batch(self, steps: int, episodes: int) -> Batch:
        if self._logged:
            self.log.info[:episodes] = self.games.states[:episodes, self._logged]
        if self._env.has_mask:
            self._env.actions.check_mask(self.log.allowed[:steps])
        return take(self.log, self.games.order[:steps], np.arange(episodes))


class _DynamicsRollout(Rollout):
    def __init__(self, policy: Policy, env: EnvFacts, greedy: bool = False) -> None:
        super().__init__(policy, env, greedy)
        assert env.dynamics
        self._functions, self._parameters = adapt(env.dynamics, env.observation_space)
        if env.dynamics.mask and not env.has_mask:
            notify(UNUSED_MASK)
        self._expected_length = float(env.likely_length)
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
        return _just_enough(join(rounds, done), order, request.sizes)


def _just_enough(batch: Batch, order: np.ndarray, steps: np.ndarray) -> Batch:
    """Each run's first episodes that have `steps` in all. `order` sorts the batch by run and number.

    Episodes that were played beyond those cost time, but cannot change the batch.
    """
    layout = batch.layout._replace(lengths=batch.lengths[order])
    runs, totals = layout.runs, layout.steps
    is_needed = layout.first_steps - (totals.cumsum() - totals)[runs] < steps[runs]
    return batch.select(order[is_needed], np.bincount(runs[is_needed], minlength=len(steps)))


class CompiledRollout(_DynamicsRollout):
    """With the compiled MLP, whole episodes are one kernel, and threads share them out."""

    def __init__(self, policy: Policy, env: EnvFacts, greedy: bool = False) -> None:
        super().__init__(policy, env, greedy)
        assert isinstance(policy.network, CompiledMlp)
        self._threads = policy.network.threads
        self._step_cost = policy.network.step_cost + _STEP_COST
        self._for_thread = functools.cache(
            lambda thread: (_Buffers(env, self._parameters), policy.compiled(thread))
        )
        (buffers, compiled), none = self._for_thread(0), self._none
        example = Request(0, none, none, none), none, 0, 0, buffers.games, buffers.log
        self._play = unchecked(kernel(play, **self._functions), *example, self.sampler, compiled)

    def _play_episodes(self, request: Request, done: np.ndarray) -> Batch:
        def job(thread: int, first: int, stop: int) -> Batch:
            (buffers, policy), episodes = self._for_thread(thread), stop - first
            room = int(self._expected_length * episodes)
            while True:
                buffers.make_room(room, episodes)
                games, log = buffers.games, buffers.log
                steps = self._play(request, done, first, stop, games, log, self.sampler, policy)
                if steps == ENDLESS:
                    raise endless_episode()
                if steps != LOG_IS_FULL:
                    return buffers.batch(steps, episodes)
                room = len(log.rewards) + 1  # playing them again gives the same episodes

        episodes = sum(request.sizes.tolist())
        work = self._expected_length * episodes * self._step_cost
        batch = join(self._threads.share(job, episodes, work), request.sizes)
        self._expected_length = len(batch.rewards) / episodes
        return batch


class TorchRollout(_DynamicsRollout):
    """A torch network acts on all episodes at once, with a kernel between its calls.

    torch rounds by the size of the batch, so nothing here may depend on earlier batches.
    """

    @functools.cached_property
    def _kernels(self) -> list[Function]:
        return [kernel(function, **self._functions) for function in (start, look, act, sort_steps)]

    def _play_episodes(self, request: Request, done: np.ndarray) -> Batch:
        start, look, act, sort_steps = self._kernels
        network, features = self.policy.frozen(), self.policy.network.feature_size
        buffers = _Buffers(self.env, self._parameters, features)
        episodes = count = int(request.sizes.sum())
        memory = np.zeros((episodes, features), np.float32)
        buffers.make_room(0, episodes)
        start(request, done, 0, episodes, buffers.games, buffers.log)
        row = t = 0
        while count:
            if t == ENDLESS_STEPS and not self.env.max_episode_steps:
                raise endless_episode()
            buffers.make_room(row + count, episodes)
            games, log, rows = buffers.games, buffers.log, slice(row, row + count)
            playing = games.playing[:count]
            look(games, playing, log, row)
            layout = Layout.of_runs(np.bincount(games.runs[playing], minlength=len(done)))
            log.outputs[rows], log.features[rows] = network(
                log.observations[rows], layout, memory[playing]
            )
            memory[playing] = log.features[rows]
            row, t, count = row + count, t + 1, act(self.sampler, games, playing, t, log, row)
        sort_steps(buffers.games, buffers.log, episodes)
        return buffers.batch(row, episodes)._replace(counts=request.sizes)
