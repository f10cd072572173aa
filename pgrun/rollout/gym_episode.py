"""One episode of a Gymnasium environment, written into a buffer step by step:

    episode.reset(instance, keys)
    while episode.step():
        pass

A torch network takes several episodes through those steps together, and acts between them.
"""

import functools
from collections.abc import Callable
from typing import Any

import gymnasium as gym
import numpy as np

from pgrun.config.schema import ENDLESS_STEPS, SUCCESS
from pgrun.envs.actions import ActionAdapter
from pgrun.envs.catalogue import EnvFacts
from pgrun.envs.instance import Instance
from pgrun.envs.making import OLD_GYM
from pgrun.envs.observations import as_number, observation_flattener
from pgrun.kernels.link import inlined, kernel, unchecked
from pgrun.messages import UsageError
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
) -> bool:
    """`sample`, at one row. It takes only the arrays that it needs, since each costs time at every step."""
    return sample(sampler, outputs[row], allowed[row], rng, actions[row], bounded)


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
) -> bool:
    outputs_for(policy, 0, observations[row : row + 1], outputs[row : row + 1])
    return _draw(sampler, rng, bounded, outputs, allowed, actions, row)


_linked = functools.cache(kernel)


class Episode:
    """Of a plain environment, reset by hand: Gymnasium's vector ones add a filler step at each end.

    Without a compiled `policy`, the caller writes the network's outputs at `row` before each step.
    """

    def __init__(
        self, env: EnvFacts, sampler: Sampler, buffer: Batch, policy: CompiledPolicy | None = None
    ) -> None:
        self._env, self._sampler, self._policy = env, sampler, policy
        self._flatten = observation_flattener(space := env.observation_space, bool(env.states))
        self._is_vector = isinstance(space, gym.spaces.Box) and len(space.shape) == 1
        self._rng, self._bounded = np.zeros(1, np.uint64), np.zeros(env.actions.size)
        # A Discrete action is by far the most usual, and a memoryview reads it fastest.
        self._is_discrete = isinstance(env.action_space, gym.spaces.Discrete)
        self._numbers = self._bounded.data
        self._unflatten = ActionAdapter(env.action_space).unflatten
        self._kernel: Callable[..., bool] | None = None
        self.write_into(buffer)

    def reset(
        self, instance: Instance, keys: tuple[int, int], number: int = 0, row: int = 0
    ) -> None:
        """Begin the buffer's episode `number`, at its `row`."""
        if number == len(self.buffer.lengths):
            self.write_into(enlarged(self._env, self.buffer, 0, number + 1))
        self._instance, self._step_env, self._number = instance, instance.env.step, number
        self._first_row = self.row = row
        self._limit = row + (self._env.max_episode_steps or ENDLESS_STEPS)
        self.rewards: list[float] = []
        self._awaits_success = instance.watches_success
        env_key, self._rng[0] = keys
        self._observe(*instance.reset(env_key))

    def step(self) -> bool:
        """Draw an action for the latest observation, and take it. False once the episode is over."""
        if not self._draw_action(self.row):  # the network has broken down, which the update reports
            self.rewards.append(0.0)
            return self._end(None, False, None)
        action = int(self._numbers[0]) if self._is_discrete else self._unflatten(self._bounded)
        result = self._step_env(action)
        if len(result) != 5:
            raise UsageError(f"The environment is written for the old gym: {OLD_GYM}")
        observation, reward, terminated, truncated, info = result
        self.rewards.append(reward if type(reward) is float else as_number(reward))
        self.row += 1
        if self._awaits_success and info and SUCCESS in info:
            self._awaits_success = not self._instance.read_info.number(info, SUCCESS) > 0
        if terminated or truncated:
            return self._end(observation, terminated, info)
        if self.row == self._limit:
            if not self._env.max_episode_steps:
                raise endless_episode()
            return self._end(observation, False, info)
        self._observe(observation, info)
        return True

    def _observe(self, observation: Any, info: Any) -> None:
        row, size = self.row, self._size
        if row == self._room:
            self.write_into(enlarged(self._env, self.buffer, row + 1, 0))
        if self._is_vector:
            try:  # it checks the shape and dtype and copies, in half of NumPy's time
                self._observations[row * size : row * size + size] = observation
            except (TypeError, ValueError, NotImplementedError):
                self._is_vector = False
        if not self._is_vector:
            flat, stored = self._flatten(observation), self.buffer.observations
            if stored.itemsize < 4 and not np.can_cast(flat.dtype, stored.dtype):
                # The space understates its dtype, as when a wrapper scales pixels and does not say so.
                self.write_into(self.buffer._replace(observations=stored.astype(np.float32)))
            self.buffer.observations[row] = flat
        if self._has_mask:
            self.buffer.allowed[row] = self._instance.mask(observation, info)

    def _end(self, observation: Any, terminated: bool, info: Any) -> bool:
        buffer, number, length = self.buffer, self._number, len(self.rewards)
        rows = slice(self._first_row, self._first_row + length)
        buffer.rewards[rows], buffer.t[rows] = self.rewards, np.arange(length)
        buffer.lengths[number], buffer.terminated[number] = length, bool(terminated)
        buffer.episode_returns[number] = self._instance.episode_return(self.rewards)
        buffer.final_observations[number] = 0 if observation is None else self._flatten(observation)
        if self._env.info_keys:
            # Success on any step counts.
            has_succeeded = self._instance.watches_success and not self._awaits_success
            info = {**(info or {}), SUCCESS: True} if has_succeeded else info
            buffer.info[number] = self._instance.read_info(info)
        return False

    def abandon(self) -> None:
        """The batch is full without it. Its rows only keep their place, until it is thrown away."""
        self.buffer.lengths[self._number] = len(self.rewards)

    def write_into(self, buffer: Batch) -> None:
        self.buffer, self._has_mask = buffer, self._env.has_mask
        self._room, self._size = buffer.observations.shape
        self._observations = buffer.observations.reshape(-1).data
        self._draw_action = self._drawing(buffer)

    def _drawing(self, buffer: Batch) -> Callable[[int], bool]:
        """The kernel that draws the action at a row, and writes the environment's form to `_bounded`."""
        arguments: tuple[object, ...] = (self._policy, buffer.observations) if self._policy else ()
        arguments += self._sampler, self._rng, self._bounded
        arguments += buffer.outputs, buffer.allowed, buffer.actions
        if not self._kernel:
            self._kernel = unchecked(
                _linked(_compute_and_draw if self._policy else _draw), *arguments, 0
            )
        return functools.partial(self._kernel, *arguments)
