"""Episodes of a Gymnasium environment, one after another in this process."""

import functools
import re
from collections.abc import Callable
from typing import Any

import gymnasium as gym
import numpy as np

from pgrun.config.schema import Settings
from pgrun.envs.action_spaces import ActionAdapter, flat_mask
from pgrun.envs.catalogue import EnvFacts, make_env
from pgrun.envs.observations import observation_flattener
from pgrun.errors import UsageError
from pgrun.kernels.each import Layout, take
from pgrun.kernels.link import kernel, unchecked
from pgrun.policy.compiled_policy import CompiledPolicy, outputs_for
from pgrun.policy.distribution import Sampler, sample
from pgrun.policy.mlp import CompiledMlp
from pgrun.policy.policy import Backend, Policy
from pgrun.rollout.base import Request, episode_keys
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
    log: Batch,
    row: int,
) -> bool:
    outputs_for(policy, 0, log.observations[row : row + 1], log.outputs[row : row + 1])
    return sample(sampler, log.outputs[row], log.allowed[row], rng, log.actions[row], bounded)


class GymPlayer:
    """Plain environments, reset by hand: Gymnasium's vector ones add a filler step at each end.

    It acts with its own copy of a run's policy, on the CPU beside the environment.
    """

    def __init__(self, settings: Settings, env: EnvFacts, sampler: Sampler, **make: Any) -> None:
        self._env, self._sampler = env, sampler
        self._policy = Policy([settings], env.observation_shape, env.actions, Backend(settings))
        # One instance for each run, so that an environment's own state never passes between runs.
        self._make = functools.partial(make_env, settings.env, **make)
        self._instances: dict[int, gym.Env[Any, Any]] = {}
        self._flatten = observation_flattener(env.observation_space)
        self._unflatten = ActionAdapter(env.action_space).unflatten
        self._rng, self._bounded = np.zeros(1, np.uint64), np.zeros(env.actions.size)
        self._log = empty_batch(env, 1, 1)
        self._act_kernel: Callable[..., bool] | None = None
        self.after_each_step: Callable[[gym.Env[Any, Any]], None] | None = None

    def close(self) -> None:
        for instance in self._instances.values():
            instance.close()

    def play(
        self, request: Request, run: int, policy: State, next_episode: NextEpisode
    ) -> tuple[list[int], Batch]:
        """The indices of the episodes that it played, and their batch."""
        self._policy.load_state(policy)
        self._act = self._actor()
        if run not in self._instances:
            self._instances[run] = self._make()
        indices: list[int] = []
        steps = length = 0
        while (index := next_episode(length)) is not None:
            env_key, self._rng[0] = _episode_keys(request, run, index)
            try:
                # 31 bits, since many environments hand their seed on to libraries that take no more.
                length = self._episode(self._instances[run], env_key >> 33, len(indices), steps)
            except (TypeError, ValueError) as error:
                if re.search("unpack|keyword argument '(seed|options)'", str(error)):
                    error.add_note(
                        "Is it written for the old gym? reset(seed=None, options=None) must return "
                        "(observation, info), and step (observation, reward, terminated, truncated, info)."
                    )
                raise
            indices.append(index)
            steps += length
        return indices, take(self._log, np.arange(steps), np.arange(len(indices)))

    def _make_room(self, steps: int, episodes: int) -> None:
        self._log = enlarged(self._env, self._log, steps, episodes)
        self._act = self._actor()

    def _actor(self) -> Callable[[int], bool]:
        """Acts on the observation in a row of the log."""
        log = self._log
        if isinstance(self._policy.network, CompiledMlp):
            arguments = self._policy.compiled(), self._sampler, self._rng, self._bounded, log
            self._act_kernel = self._act_kernel or unchecked(_act, *arguments, 0)
            return functools.partial(self._act_kernel, *arguments)
        forward = self._policy.frozen()

        def act(row: int) -> bool:
            log.outputs[row] = forward(log.observations[row : row + 1], _ONE_STEP)
            outputs, allowed, action = log.outputs[row], log.allowed[row], log.actions[row]
            return _sample(self._sampler, outputs, allowed, self._rng, action, self._bounded)

        return act

    def _episode(self, env: gym.Env[Any, Any], seed: int, episode: int, first_row: int) -> int:
        """Play into the log, and return the length."""
        flatten, unflatten, bounded = self._flatten, self._unflatten, self._bounded
        if episode == len(self._log.lengths):
            self._make_room(0, episode + 1)
        observation, info = env.reset(seed=seed)
        log, rewards, terminated = self._log, [], False
        for row in range(first_row, first_row + self._env.max_episode_steps):
            if row == len(log.rewards):
                self._make_room(row + 1, 0)
                log = self._log
            log.observations[row] = flatten(observation)
            if self._env.has_mask:
                log.allowed[row] = self._checked_mask(info)
            if not self._act(row):
                rewards.append(0.0)
                break
            observation, reward, terminated, truncated, info = env.step(unflatten(bounded))
            rewards.append(float(reward) if isinstance(reward, float | int) else _number(reward))
            if self.after_each_step:
                self.after_each_step(env)
            if terminated or truncated:
                break

        rows = slice(first_row, first_row + len(rewards))
        log.rewards[rows], log.t[rows] = rewards, np.arange(len(rewards))
        log.lengths[episode], log.episode_returns[episode] = len(rewards), sum(rewards)
        log.terminated[episode] = bool(terminated)
        log.final_observations[episode] = flatten(observation)
        return len(rewards)

    def _checked_mask(self, info: dict[str, Any]) -> np.ndarray:
        if "action_mask" not in info:
            raise UsageError("env.action_mask=true, but the environment's info has no action_mask.")
        mask = flat_mask(info["action_mask"])
        self._env.actions.check_mask(mask)
        return mask


def _number(reward: Any) -> float:
    try:
        return float(np.asarray(reward).item())
    except (TypeError, ValueError):
        raise UsageError(
            f"The environment's reward must be one number, and it was {reward!r}."
        ) from None
