"""Rollouts of compiled dynamics."""

import abc
import functools
from collections.abc import Callable

import numpy as np

from pgrun.config.schema import ENDLESS_STEPS
from pgrun.envs.actions import UNUSED_MASK
from pgrun.envs.catalogue import EnvFacts
from pgrun.envs.dynamics import adapt
from pgrun.kernels.each import Layout
from pgrun.kernels.link import Function, kernel, unchecked
from pgrun.kernels.replay import is_recording, note
from pgrun.messages import notify
from pgrun.policy.mlp import CompiledMlp
from pgrun.policy.policy import Policy
from pgrun.rollout.base import Request, Rollout, endless_episode
from pgrun.rollout.batch import Batch, empty_batch, enlarged, join
from pgrun.rollout.compiled_episode import (
    BUFFER_IS_FULL,
    ENDLESS,
    Envs,
    gather,
    observe_all,
    play,
    reset_all,
    step_all,
)

_STEP_COST = 500  # of sampling and physics, in the multiply-adds that `Threads` counts


class _Workspace:
    """One thread's envs and buffer, which grow as needed."""

    def __init__(self, env: EnvFacts, parameters: np.ndarray, features: int = 0) -> None:
        assert env.dynamics
        self._env, self._parameters, self.buffer = env, parameters, empty_batch(env, 0, 0, features)
        self._state_size = env.dynamics.state_size
        self._logged = np.array([env.dynamics.logged[key] for key in env.info_keys], np.int64)
        self._gather: Function | None = None
        self.envs = self._new_envs(np.empty(0, np.int64))

    def make_room(self, steps: int, episodes: int) -> None:
        """Episodes in progress survive more steps, but not more episodes."""
        if (buffer := enlarged(self._env, self.buffer, steps, episodes)) is not self.buffer:
            self.buffer, rows = buffer, np.resize(self.envs.episode_of_row, len(buffer.rewards))
            envs = self._new_envs(rows) if episodes > len(self.envs.runs) else self.envs
            self.envs = envs._replace(episode_of_row=rows)

    def _new_envs(self, rows: np.ndarray) -> Envs:
        episodes = len(self.buffer.lengths)
        runs, playing = np.empty((2, episodes), np.int64)
        env_streams, action_streams = np.empty((2, episodes, 1), np.uint64)
        states = np.empty((episodes, self._state_size))
        limit, action = self._env.max_episode_steps or 0, np.empty(self._env.actions.size)
        return Envs(
            limit,
            self._parameters,
            runs,
            states,
            env_streams,
            action_streams,
            playing,
            action,
            rows,
        )

    def batch(self, steps: int, episodes: int) -> Batch:
        batch = empty_batch(self._env, steps, episodes, self.buffer.features.shape[1])
        arguments = self.envs, self._logged, self.buffer, batch
        self._gather = self._gather or unchecked(gather, *arguments)
        self._gather(*arguments)
        note(gather, *arguments)
        if self._env.has_mask:
            self._env.actions.check_mask(batch.allowed)
        return batch


class _DynamicsRollout(Rollout):
    def __init__(self, policy: Policy, env: EnvFacts, greedy: bool = False) -> None:
        super().__init__(policy, env, greedy)
        assert env.dynamics
        self._functions, record = adapt(env.dynamics, env.observation_space, env.states)
        self.parameters = record.repeat(len(policy.network.parameters))
        self._parameters = self.parameters.view(np.uint8).reshape(len(self.parameters), -1)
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
            likely = np.minimum(lengths / 0.9, self.env.max_episode_steps or np.inf)
            counts = np.ceil(missing / likely).astype(np.int64)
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
    if is_needed.all() and (len(steps) == 1 or (np.diff(order) == 1).all()):
        return batch
    return batch.select(order[is_needed], np.bincount(runs[is_needed], minlength=len(steps)))


class CompiledRollout(_DynamicsRollout):
    """With the compiled MLP, whole episodes are one kernel, and threads share them out."""

    def __init__(self, policy: Policy, env: EnvFacts, greedy: bool = False) -> None:
        super().__init__(policy, env, greedy)
        assert isinstance(policy.network, CompiledMlp)
        self._threads = policy.network.threads
        self._step_cost = policy.network.step_cost + _STEP_COST
        self._for_thread = functools.cache(
            lambda thread: (_Workspace(env, self._parameters), policy.compiled(thread))
        )
        (workspace, compiled), none = self._for_thread(0), self._none
        example = Request(0, none, none, none), none, 0, 0, workspace.envs, workspace.buffer
        self._kernel = kernel(play, **self._functions)
        self._play = unchecked(self._kernel, *example, self.sampler, compiled)

    def _play_episodes(self, request: Request, done: np.ndarray) -> Batch:
        def job(thread: int, first: int, stop: int) -> Batch:
            (workspace, policy), episodes = self._for_thread(thread), stop - first
            room = most or int(self._expected_length * episodes)
            while True:
                workspace.make_room(room, episodes)
                envs, buffer = workspace.envs, workspace.buffer
                arguments = request, done, first, stop, envs, buffer, self.sampler, policy
                if (steps := self._play(*arguments)) == ENDLESS:
                    raise endless_episode()
                if steps != BUFFER_IS_FULL:
                    note(self._kernel, *arguments)
                    return workspace.batch(most or steps, episodes)
                room = len(buffer.rewards) + 1  # playing them again gives the same episodes

        episodes = sum(request.sizes.tolist())
        most = episodes * (self.env.max_episode_steps or 0) if is_recording() else 0
        work = 0 if most else self._expected_length * episodes * self._step_cost
        batch = join(self._threads.share(job, episodes, work), request.sizes)
        self._expected_length = len(batch.rewards) / episodes
        return batch


class TorchRollout(_DynamicsRollout):
    """A torch network acts on all episodes at once, with a kernel between its calls.

    torch rounds by the size of the batch, so nothing here may depend on earlier batches.
    """

    def __init__(self, policy: Policy, env: EnvFacts, greedy: bool = False) -> None:
        super().__init__(policy, env, greedy)
        link: Callable[[Function], Function] = functools.partial(kernel, **self._functions)
        example = _Workspace(env, self._parameters)
        envs, buffer = example.envs, example.buffer
        self._reset_all = link(reset_all)
        self._observe_all = unchecked(link(observe_all), envs, envs.playing, buffer, 0)
        self._step_all = unchecked(link(step_all), self.sampler, envs, envs.playing, 0, buffer, 0)

    def _play_episodes(self, request: Request, done: np.ndarray) -> Batch:
        act, features = self.policy.frozen(), self.policy.network.feature_size
        workspace = _Workspace(self.env, self._parameters, features)
        episodes = count = int(request.sizes.sum())
        memory = np.zeros((episodes, features), np.float32)
        workspace.make_room(0, episodes)
        self._reset_all(request, done, 0, episodes, workspace.envs, workspace.buffer)
        row, t, layout = 0, 0, Layout.of_runs(request.sizes)
        while count:
            if t == ENDLESS_STEPS and not self.env.max_episode_steps:
                raise endless_episode()
            workspace.make_room(row + count, episodes)
            envs, buffer, rows = workspace.envs, workspace.buffer, slice(row, row + count)
            playing = envs.playing[:count]
            self._observe_all(envs, playing, buffer, row)
            outputs, after = act(buffer.observations[rows], layout, memory.take(playing, 0))
            buffer.outputs[rows], buffer.features[rows], memory[playing] = outputs, after, after
            count = self._step_all(self.sampler, envs, playing, t, buffer, row)
            if count < len(playing):
                layout = Layout.of_runs(
                    np.bincount(envs.runs[playing[:count]], minlength=len(done))
                )
            row, t = rows.stop, t + 1
        return workspace.batch(row, episodes)._replace(counts=request.sizes)
