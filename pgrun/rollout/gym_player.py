"""Episodes of a Gymnasium environment, one after another in this process."""

import functools
import re
from collections.abc import Callable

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
    log: Batch,
    row: int,
) -> bool:
    outputs_for(policy, 0, log.observations[row : row + 1], log.outputs[row : row + 1])
    return sample(sampler, log.outputs[row], log.allowed[row], rng, log.actions[row], bounded)


class GymPlayer:
    """Plain environments, reset by hand: Gymnasium's vector ones add a filler step at each end.

    It acts with its own copy of a run's policy, on the CPU beside the environment.
    """

    def __init__(self, settings: Settings, env: EnvFacts, sampler: Sampler) -> None:
        self._env, self.sampler = env, sampler
        self._policy = Policy([settings], env.observation_shape, env.actions, Backend(settings))
        self._flatten = observation_flattener(env.observation_space)
        self._unflatten = ActionAdapter(env.action_space).unflatten
        self._rng, self._bounded = np.zeros(1, np.uint64), np.zeros(env.actions.size)
        self._log = empty_batch(env, 1, 1)
        self._act_kernel: Callable[..., bool] | None = None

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

    def _actor(self) -> Callable[[int], bool]:
        """Acts on the observation in a row of the log."""
        log = self._log
        if isinstance(self._policy.network, CompiledMlp):
            arguments = self._policy.compiled(), self.sampler, self._rng, self._bounded, log
            self._act_kernel = self._act_kernel or unchecked(_act, *arguments, 0)
            return functools.partial(self._act_kernel, *arguments)
        forward = self._policy.frozen()

        def act(row: int) -> bool:
            log.outputs[row] = forward(log.observations[row : row + 1], _ONE_STEP)
            outputs, allowed, action = log.outputs[row], log.allowed[row], log.actions[row]
            return _sample(self.sampler, outputs, allowed, self._rng, action, self._bounded)

        return act

    def _episode(self, instance: Instance, key: int, episode: int, first_row: int) -> int:
        """Play into the log, and return the length."""
        if episode == len(self._log.lengths):
            self._make_room(0, episode + 1)
        flatten, unflatten, bounded = self._flatten, self._unflatten, self._bounded
        step, limit, has_mask = instance.env.step, self._env.max_episode_steps, self._env.has_mask
        observation, info = instance.reset(key)
        act, observations, rewards, terminated = self._act, self._log.observations, [], False
        for row in range(first_row, first_row + (limit or ENDLESS_STEPS)):
            if row == len(observations):
                self._make_room(row + 1, 0)
                act, observations = self._act, self._log.observations
            observations[row] = flatten(observation)
            if has_mask:
                self._log.allowed[row] = instance.mask(observation, info)
            if not act(row):
                rewards.append(0.0)
                break
            observation, reward, terminated, truncated, info = step(unflatten(bounded))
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
        return len(rewards)
