"""Episodes of a Gymnasium environment, one after another in this process."""

import functools
import math
import re
from collections.abc import Callable

import gymnasium as gym
import numpy as np

from pgrun.config.schema import ENDLESS_STEPS, Settings
from pgrun.envs.action_spaces import ActionAdapter
from pgrun.envs.catalogue import EnvFacts
from pgrun.envs.instance import OLD_GYM, Instance
from pgrun.envs.observations import as_number, observation_flattener
from pgrun.errors import UsageError
from pgrun.kernels.each import Layout, take
from pgrun.kernels.link import kernel, unchecked
from pgrun.policy.compiled_policy import CompiledPolicy, outputs_for
from pgrun.policy.distribution import Sampler, sample
from pgrun.policy.mlp import CompiledMlp
from pgrun.policy.policy import Backend, Policy
from pgrun.rollout.base import Request, endless_episode, episode_keys
from pgrun.rollout.batch import Batch, empty_batch, enlarged
from pgrun.state import State

# Given the length of the episode just played, the next one's index in the batch, or None.
NextEpisode = Callable[[int], int | None]

_ONE_STEP = Layout.of_runs(np.array([1]))
_episode_keys, _sample = kernel(episode_keys), kernel(sample)


@kernel
def _act(
    policy: CompiledPolicy,
    sampler: Sampler,
    rng: np.ndarray,
    bounded: np.ndarray,
    observations: np.ndarray,
    outputs: np.ndarray,
    allowed: np.ndarray,
    actions: np.ndarray,
    row: int,
) -> float:
    """Returns the action's first number, or NaN if the network has broken down.

    It takes only the log's arrays that it needs, since each costs time at every step.
    """
    outputs_for(policy, 0, observations[row : row + 1], outputs[row : row + 1])
    is_sound = sample(sampler, outputs[row], allowed[row], rng, actions[row], bounded)
    return bounded[0] if is_sound else math.nan


class GymPlayer:
    """Plain environments, reset by hand: Gymnasium's vector ones add a filler step at each end.

    It acts with its own copy of a run's policy, on the CPU beside the environment.
    """

    def __init__(self, settings: Settings, env: EnvFacts, sampler: Sampler) -> None:
        self._env, self.sampler = env, sampler
        self._policy = Policy([settings], env.observation_shape, env.actions, Backend(settings))
        self._flatten = observation_flattener(env.observation_space)
        space = env.observation_space
        self._is_vector = isinstance(space, gym.spaces.Box) and len(space.shape) == 1
        self._unflatten = ActionAdapter(env.action_space).unflatten
        self._rng, self._bounded = np.zeros(1, np.uint64), np.zeros(env.actions.size)
        self._log = empty_batch(env, 1, 1)
        self._compiled = (
            self._policy.compiled() if isinstance(self._policy.network, CompiledMlp) else None
        )
        self._act_kernel: Callable[..., float] | None = None

    def play(
        self,
        instance: Instance,
        request: Request,
        run: int,
        policy: State,
        next_episode: NextEpisode,
    ) -> tuple[list[int], Batch]:
        """The indices of the episodes that it played, and their batch."""
        self._policy.load_state(policy)
        self._act = self._actor()
        indices: list[int] = []
        steps = length = 0
        while (index := next_episode(length)) is not None:
            env_key, self._rng[0] = _episode_keys(request, run, index)
            try:
                length = self._episode(instance, env_key, len(indices), steps)
            except ValueError as error:
                if re.search(r"unpack \(expected 5", str(error)):
                    raise UsageError(
                        f"The environment is written for the old gym: {OLD_GYM}"
                    ) from None
                raise
            indices.append(index)
            steps += length
        return indices, take(self._log, np.arange(steps), np.arange(len(indices)))

    def _make_room(self, steps: int, episodes: int) -> None:
        self._log = enlarged(self._env, self._log, steps, episodes)
        self._act = self._actor()

    def _actor(self) -> Callable[[int], float]:
        """Acts on the observation in a row of the log, as `_act` does."""
        log = self._log
        if self._compiled:
            arguments = (
                self._compiled, self.sampler, self._rng, self._bounded,
                log.observations, log.outputs, log.allowed, log.actions,
            )  # fmt: skip
            self._act_kernel = self._act_kernel or unchecked(_act, *arguments, 0)
            return functools.partial(self._act_kernel, *arguments)
        forward = self._policy.frozen()

        def act(row: int) -> float:
            log.outputs[row] = forward(log.observations[row : row + 1], _ONE_STEP)
            outputs, allowed, action = log.outputs[row], log.allowed[row], log.actions[row]
            is_sound = _sample(self.sampler, outputs, allowed, self._rng, action, self._bounded)
            return self._bounded[0] if is_sound else math.nan

        return act

    def _episode(self, instance: Instance, key: int, episode: int, first_row: int) -> int:
        """Play into the log, and return the length."""
        if episode == len(self._log.lengths):
            self._make_room(0, episode + 1)
        flatten, unflatten, bounded = self._flatten, self._unflatten, self._bounded
        step, limit, has_mask = instance.env.step, self._env.max_episode_steps, self._env.has_mask
        is_discrete = isinstance(self._env.action_space, gym.spaces.Discrete)
        observation, info = instance.reset(key)
        act, observations, rewards, terminated = self._act, self._log.observations, [], False
        numbers, size, is_vector = (
            observations.reshape(-1).data,
            observations.shape[1],
            self._is_vector,
        )
        for row in range(first_row, first_row + (limit or ENDLESS_STEPS)):
            if row == len(observations):
                self._make_room(row + 1, 0)
                act, observations = self._act, self._log.observations
                numbers = observations.reshape(-1).data
            if is_vector:
                try:  # it checks the shape and dtype and copies, in half of NumPy's time
                    numbers[row * size : row * size + size] = observation
                except (TypeError, ValueError, NotImplementedError):
                    is_vector = self._is_vector = False
            if not is_vector:
                observations[row] = flatten(observation)
            if has_mask:
                self._log.allowed[row] = instance.mask(observation, info)
            if math.isnan(first := act(row)):
                rewards.append(0.0)
                break
            action = int(first) if is_discrete else unflatten(bounded)
            observation, reward, terminated, truncated, info = step(action)
            rewards.append(float(reward) if isinstance(reward, float) else as_number(reward))
            if terminated or truncated:
                break
        else:
            if not limit:
                raise endless_episode()

        log, rows = self._log, slice(first_row, first_row + len(rewards))
        log.rewards[rows], log.t[rows] = rewards, np.arange(len(rewards))
        log.lengths[episode], log.terminated[episode] = len(rewards), bool(terminated)
        log.episode_returns[episode] = instance.episode_return(rewards)
        log.final_observations[episode] = flatten(observation)
        if self._env.info_keys:
            log.info[episode] = instance.read_info(info)
        return len(rewards)
