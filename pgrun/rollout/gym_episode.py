"""One episode of a Gymnasium environment, written into a buffer step by step:

    episode.reset(instance, keys)
    while episode.step():
        pass

A torch network takes several episodes through those steps together, and acts between them.
"""

import functools
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import gymnasium as gym
import numpy as np

from pgrun.config.schema import ENDLESS_STEPS, SUCCESS
from pgrun.envs.actions import ActionAdapter
from pgrun.envs.catalogue import EnvFacts
from pgrun.envs.instance import Instance
from pgrun.envs.making import OLD_GYM
from pgrun.envs.observations import as_number, observation_flattener
from pgrun.kernels.link import inlined, kernel
from pgrun.kernels.replay import STOP, prepared
from pgrun.messages import UsageError
from pgrun.policy.distribution import Sampler, sample
from pgrun.policy.mlp_kernels import CompiledPolicy, outputs_for
from pgrun.rollout.base import endless_episode
from pgrun.rollout.batch import Batch, enlarged


class _Turn(NamedTuple):
    """What passes between Python and the kernel at each step. Each further array would cost time."""

    place: np.ndarray  # the row in the buffer, and that of the episode's first step
    rng: np.ndarray
    bounded: np.ndarray  # the action, as the environment takes it
    outputs: np.ndarray  # these four are the buffer's
    allowed: np.ndarray
    actions: np.ndarray
    t: np.ndarray


@inlined
def _draw(sampler: Sampler, turn: _Turn) -> int:
    row = turn.place[0]
    turn.t[row] = row - turn.place[1]
    outputs, allowed, action = turn.outputs[row], turn.allowed[row], turn.actions[row]
    return 0 if sample(sampler, outputs, allowed, turn.rng, action, turn.bounded) else STOP


def _compute_and_draw(
    policy: CompiledPolicy, seen: np.ndarray, sampler: Sampler, turn: _Turn
) -> int:
    rows = slice(turn.place[0], turn.place[0] + 1)
    outputs_for(policy, 0, seen[rows], turn.outputs[rows])
    return _draw(sampler, turn)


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
        self._cells = (np.zeros(2, np.int64), np.zeros(1, np.uint64), np.zeros(env.actions.size))
        self._bounded = self._cells[2]
        # A memoryview reads and writes single numbers far faster than NumPy.
        self._place, self._rng, self._numbers = (array.data for array in self._cells)
        self._is_discrete = isinstance(env.action_space, gym.spaces.Discrete)
        self._unflatten = ActionAdapter(env.action_space).unflatten
        self.write_into(buffer)

    def reset(
        self,
        instance: Instance,
        keys: Sequence[int],
        number: int = 0,
        row: int = 0,
        follows: bool = False,
    ) -> None:
        """Begin the buffer's episode `number`, at its `row`. `follows` is as in `Instance.reset`."""
        if number == len(self._lengths):
            self.write_into(enlarged(self._env, self.buffer, 0, number + 1))
        self._instance, self._step_env, self._number = instance, instance.env.step, number
        self._place[1] = self.row = row
        self._limit = row + (self._env.max_episode_steps or ENDLESS_STEPS)
        self.rewards: list[float] = []
        self._awaits_success = instance.watches_success
        env_key, self._rng[0] = keys
        self._observe(*instance.reset(env_key, follows))

    def step(self) -> bool:
        """Draw an action for the latest observation, and take it. False once the episode is over."""
        self._place[0] = row = self.row
        if not self._draw_action(1):  # the network has broken down, which the update reports
            self._rewards[row] = 0.0
            self.rewards.append(0.0)
            return self._end(None, False, None)
        action = int(self._numbers[0]) if self._is_discrete else self._unflatten(self._bounded)
        result = self._step_env(action)
        if len(result) != 5:
            raise UsageError(f"The environment is written for the old gym: {OLD_GYM}")
        observation, reward, terminated, truncated, info = result
        self._rewards[row] = reward = reward if type(reward) is float else as_number(reward)
        self.rewards.append(reward)
        self.row = row + 1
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
        buffer, number, instance = self.buffer, self._number, self._instance
        self._lengths[number], self._terminated[number] = len(self.rewards), bool(terminated)
        self._returns[number] = instance.episode_return(self.rewards)
        buffer.final_observations[number] = 0 if observation is None else self._flatten(observation)
        if instance.watches_success and not self._awaits_success:  # success on any step counts
            info = {**(info or {}), SUCCESS: True}
        for column, key in enumerate(self._env.info_keys):
            self._info[number, column] = instance.read_info.number(info or {}, key)
        return False

    def abandon(self) -> None:
        """The batch is full without it. Its rows only keep their place, until it is thrown away."""
        self.buffer.lengths[self._number] = len(self.rewards)

    def write_into(self, buffer: Batch) -> None:
        self.buffer, self._has_mask = buffer, self._env.has_mask
        self._room, self._size = buffer.observations.shape
        self._observations = buffer.observations.reshape(-1).data
        self._rewards: Any = buffer.rewards.data
        self._lengths, self._terminated = buffer.lengths.data, buffer.terminated.data
        self._returns: Any = buffer.episode_returns.data
        self._info: Any = buffer.info.data
        self._draw_action = self._drawing(buffer)

    def _drawing(self, buffer: Batch) -> Callable[[int], bool]:
        """The kernel that draws an action. Its arguments are made ready once, not at every step."""
        turn = _Turn(*self._cells, buffer.outputs, buffer.allowed, buffer.actions, buffer.t)
        if not self._policy:
            return prepared([(_linked(_draw), (self._sampler, turn))])
        arguments = self._policy, buffer.observations, self._sampler, turn
        return prepared([(_linked(_compute_and_draw), arguments)])
