"""One episode of a Gymnasium environment, written into a buffer step by step."""

import functools
import math
import re
from collections.abc import Callable, Iterator

import gymnasium as gym
import numpy as np

from pgrun.config.schema import ENDLESS_STEPS
from pgrun.envs.actions import ActionAdapter
from pgrun.envs.catalogue import EnvFacts
from pgrun.envs.instance import OLD_GYM, Instance
from pgrun.envs.observations import as_number, observation_flattener
from pgrun.errors import UsageError
from pgrun.kernels.link import inlined, kernel, unchecked
from pgrun.policy.distribution import Sampler, sample
from pgrun.policy.mlp_kernels import CompiledPolicy, outputs_for
from pgrun.rollout.base import endless_episode
from pgrun.rollout.batch import Batch, enlarged


@inlined
def _draw(
    sampler: Sampler,
    rng: np.ndarray,
    bounded: np.ndarray,
    outputs: np.ndarray,
    allowed: np.ndarray,
    actions: np.ndarray,
    row: int,
) -> float:
    """Returns the action's first number, or NaN if the network has broken down.

    It takes only the buffer's arrays that it needs, since each costs time at every step.
    """
    is_sound = sample(sampler, outputs[row], allowed[row], rng, actions[row], bounded)
    return bounded[0] if is_sound else math.nan


def _compute_and_draw(
    policy: CompiledPolicy,
    observations: np.ndarray,
    sampler: Sampler,
    rng: np.ndarray,
    bounded: np.ndarray,
    outputs: np.ndarray,
    allowed: np.ndarray,
    actions: np.ndarray,
    row: int,
) -> float:
    outputs_for(policy, 0, observations[row : row + 1], outputs[row : row + 1])
    return _draw(sampler, rng, bounded, outputs, allowed, actions, row)


_linked = functools.cache(kernel)


class EpisodeWriter:
    """Plain environments, reset by hand: Gymnasium's vector ones add a filler step at each end."""

    def __init__(
        self, env: EnvFacts, sampler: Sampler, buffer: Batch, policy: CompiledPolicy | None = None
    ) -> None:
        self._env, self._sampler, self._policy = env, sampler, policy
        self._flatten = observation_flattener(space := env.observation_space)
        self._is_vector = isinstance(space, gym.spaces.Box) and len(space.shape) == 1
        self._unflatten = ActionAdapter(env.action_space).unflatten
        self._rng, self._bounded = np.zeros(1, np.uint64), np.zeros(env.actions.size)
        self._kernel: Callable[..., float] | None = None
        self.write_into(buffer)

    def write_into(self, buffer: Batch) -> None:
        self.buffer = buffer
        arguments: tuple[object, ...] = (self._policy, buffer.observations) if self._policy else ()
        arguments += self._sampler, self._rng, self._bounded
        arguments += buffer.outputs, buffer.allowed, buffer.actions
        if not self._kernel:
            self._kernel = unchecked(
                _linked(_compute_and_draw if self._policy else _draw), *arguments, 0
            )
        self._act = functools.partial(self._kernel, *arguments)

    def play(
        self,
        instance: Instance,
        keys: tuple[int, int],
        is_overtaken: Callable[[], bool] | None,
        episode: int = 0,
        first_row: int = 0,
    ) -> Iterator[int]:
        """Without a compiled policy, it pauses at each row for the caller to fill in the outputs."""
        if episode == len(self.buffer.lengths):
            self.write_into(enlarged(self._env, self.buffer, 0, episode + 1))
        unflatten, bounded, pauses = self._unflatten, self._bounded, not self._policy
        step, limit, has_mask = instance.env.step, self._env.max_episode_steps, self._env.has_mask
        is_discrete = isinstance(self._env.action_space, gym.spaces.Discrete)
        env_key, self._rng[0] = keys
        observation, info = instance.reset(env_key)
        rewards, terminated, room, is_vector = [], False, 0, self._is_vector
        for row in range(first_row, first_row + (limit or ENDLESS_STEPS)):
            if row >= room:
                if row == len(self.buffer.rewards):
                    self.write_into(enlarged(self._env, self.buffer, row + 1, 0))
                room, size = self.buffer.observations.shape
                numbers = self.buffer.observations.reshape(-1).data
            if is_vector:
                try:  # it checks the shape and dtype and copies, in half of NumPy's time
                    numbers[row * size : row * size + size] = observation
                except (TypeError, ValueError, NotImplementedError):
                    is_vector = self._is_vector = False
            if not is_vector:
                self._store(self._flatten(observation), row)
            if has_mask:
                self.buffer.allowed[row] = instance.mask(observation, info)
            if pauses:
                yield row
            if math.isnan(first := self._act(row)):
                rewards.append(0.0)
                break
            try:
                action = int(first) if is_discrete else unflatten(bounded)
                observation, reward, terminated, truncated, info = step(action)
            except ValueError as error:
                if re.search(r"unpack \(expected 5", str(error)):
                    raise UsageError(
                        f"The environment is written for the old gym: {OLD_GYM}"
                    ) from None
                raise
            rewards.append(float(reward) if isinstance(reward, float) else as_number(reward))
            if terminated or truncated:
                break
            if is_overtaken and is_overtaken():  # it will be thrown away
                self.buffer.lengths[episode] = len(rewards)
                return
        else:
            if not limit:
                raise endless_episode()

        buffer, rows = self.buffer, slice(first_row, first_row + len(rewards))
        buffer.rewards[rows], buffer.t[rows] = rewards, np.arange(len(rewards))
        buffer.lengths[episode], buffer.terminated[episode] = len(rewards), bool(terminated)
        buffer.episode_returns[episode] = instance.episode_return(rewards)
        buffer.final_observations[episode] = self._flatten(observation)
        if self._env.info_keys:
            buffer.info[episode] = instance.read_info(info)

    def _store(self, observation: np.ndarray, row: int) -> None:
        stored = self.buffer.observations
        if stored.itemsize < 4 and not np.can_cast(observation.dtype, stored.dtype):
            # The space understates its dtype, as when a wrapper scales pixels and does not say so.
            self.write_into(self.buffer._replace(observations=stored.astype(np.float32)))
        self.buffer.observations[row] = observation
