"""Episodes of a Gymnasium environment, one after another in this process."""

import functools
import re
from collections.abc import Callable, Iterable
from typing import Any

import gymnasium as gym
import numpy as np
import torch

from pgrun.config.schema import EnvSettings
from pgrun.envs.action_spaces import ActionAdapter, flat_mask
from pgrun.envs.catalogue import EnvFacts, make_env
from pgrun.envs.observations import observation_flattener
from pgrun.errors import UsageError
from pgrun.kernels.link import cpu_kernel
from pgrun.kernels.randomness import stream_key
from pgrun.policy.distribution import FORBIDDEN
from pgrun.policy.mlp import Mlp
from pgrun.policy.mlp_kernels import forward
from pgrun.policy.policy import Policy
from pgrun.rollout.acting import RUN, sample, write_input
from pgrun.rollout.base import Rollout
from pgrun.rollout.batch import Batch

# One episode as NumPy arrays: the fields of `Batch` after `num_runs`, in order.
Played = tuple[Any, ...]

_stream_key = cpu_kernel(stream_key)


def _draw(
    log_std: np.ndarray,
    options: np.ndarray,
    mapping: np.ndarray,
    greedy: bool,
    rng: np.ndarray,
    logits: np.ndarray,
    mapped: np.ndarray,
    actions: np.ndarray,
    outputs: np.ndarray,
    allowed: np.ndarray,
    t: int,
) -> bool:
    for index in range(len(logits)):
        forbidden = index < allowed.shape[1] and not allowed[t, index]
        logits[index] = FORBIDDEN if forbidden else outputs[t, index]
    return sample(logits, log_std, (options, mapping, greedy), rng, actions[t], mapped)


def _act(
    parameters: np.ndarray,
    layers: np.ndarray,
    activation: int,
    shift: np.ndarray,
    scale: np.ndarray,
    scratch: np.ndarray,
    observations: np.ndarray,
    *drawing: Any,
) -> bool:
    outputs, t = drawing[-3], drawing[-1]
    write_input(observations[t], shift, scale, scratch, 0)
    forward(parameters, layers, activation, scratch, outputs[t : t + 1])
    return _draw(*drawing)


_act_kernel, _draw_kernel = cpu_kernel(_act), cpu_kernel(_draw)


@cpu_kernel
def _prepare_input(
    observation: np.ndarray, shift: np.ndarray, scale: np.ndarray, out: np.ndarray
) -> None:
    write_input(observation, shift, scale, out, 0)


class GymRollout(Rollout):
    """Plain environments, reset by hand: Gymnasium's vector ones add a filler step at each end."""

    def __init__(
        self,
        policy: Policy,
        env: EnvFacts,
        settings: EnvSettings,
        greedy: bool = False,
        **make: Any,
    ) -> None:
        super().__init__(policy, env, greedy)
        # One instance for each run, so that an environment's own state never passes between runs.
        self._make = functools.partial(make_env, settings, **make)
        self._envs: dict[int, gym.Env[Any, Any]] = {}
        self._flatten = observation_flattener(env.observation_space)
        self._unflatten = ActionAdapter(env.action_space).unflatten
        self._mask_width = env.actions.logits if settings.action_mask else 0
        self._rng, self._mapped = np.zeros(1, np.uint64), np.zeros(env.actions.size)
        self._resize(min(env.max_episode_steps, 1024))
        self.after_each_step: Callable[[gym.Env[Any, Any]], None] | None = None

    def _resize(self, rows: int, keep: int = 0) -> None:
        arrays = (*self.step_arrays(rows)[:3], np.empty((rows, self._mask_width), bool))
        if keep:
            for new, old in zip(arrays, self._arrays, strict=True):
                new[:keep] = old[:keep]
        self._arrays: tuple[np.ndarray, ...] = arrays

    def close(self) -> None:
        for env in self._envs.values():
            env.close()

    def play(self, schedule: np.ndarray, purpose: int) -> Batch:
        played = self.play_rows(schedule, purpose, range(len(schedule)))
        return self.assemble(list(played.values()))

    def play_rows(
        self, schedule: np.ndarray, purpose: int, rows: Iterable[int]
    ) -> dict[int, Played]:
        actor = functools.lru_cache(1)(self._actor)
        try:
            return {
                row: self._episode(actor(schedule[row, RUN]), purpose, *schedule[row].tolist())
                for row in rows
            }
        except (TypeError, ValueError) as error:
            if re.search("unpack|keyword argument '(seed|options)'", str(error)):
                error.add_note(
                    "Is it written for the old gym? reset(seed=None, options=None) must return "
                    "(observation, info), and step (observation, reward, terminated, truncated, info)."
                )
            raise

    def assemble(self, played: list[Played]) -> Batch:
        fields = list(zip(*played, strict=True))
        values = self.policy.parameters.values
        per_step: Any = (
            torch.as_tensor(np.concatenate(f), device=values.device) for f in fields[:5]
        )
        per_episode: Any = map(np.array, fields[5:])
        return Batch(len(values), *per_step, *per_episode)

    def _actor(self, run: int) -> Callable[[], Callable[[int], bool]]:
        """Makes the function that acts at time t, for the step arrays as they then stand."""
        policy = self.policy
        parameters, shift, scale = (
            tensor[run].cpu().numpy()
            for tensor in (
                policy.parameters.values,
                policy.normaliser.shift,
                policy.normaliser.scale,
            )
        )
        logits = np.empty(self.env.actions.outputs, np.float32)
        drawing = (parameters[policy.log_std_columns], *self.space, self._rng, logits, self._mapped)

        if isinstance(mlp := policy.network, Mlp):
            network = (parameters, mlp.layers, mlp.activation, shift, scale, mlp.scratch(1))
            return lambda: functools.partial(
                _act_kernel, *network, self._arrays[0], *drawing, *self._arrays[1:]
            )

        module, inputs = policy.network_of(run), np.empty(self.env.observation_size, np.float32)
        batch = torch.from_numpy(inputs)[None]

        @torch.inference_mode()
        def act(t: int) -> bool:
            observations, _, outputs, _ = self._arrays
            _prepare_input(observations[t], shift, scale, inputs)
            outputs[t] = module(batch).numpy()
            return _draw_kernel(*drawing, *self._arrays[1:], t)

        return lambda: act

    def _episode(
        self, actor: Callable[[], Any], purpose: int, run: int, seed: int, number: int, start: int
    ) -> Played:
        if run not in self._envs:
            self._envs[run] = self._make()
        env, flatten, unflatten, mapped = (
            self._envs[run],
            self._flatten,
            self._unflatten,
            self._mapped,
        )
        self._rng[0] = _stream_key(seed, purpose + 1, number)
        # 31 bits, since many environments hand their seed on to libraries that take no more.
        observation, info = env.reset(seed=_stream_key(seed, purpose, start) >> 33)

        act, observations, rewards, terminated = actor(), self._arrays[0], [], False
        for t in range(self.env.max_episode_steps):
            if t == len(observations):
                self.check_growth(t)
                self._resize(2 * t, keep=t)
                act, observations = actor(), self._arrays[0]
            observations[t] = flatten(observation)  # a copy: the environment may reuse its array
            if self._mask_width:
                self._arrays[3][t] = self._checked_mask(info)
            if not act(t):
                rewards.append(0.0)
                break
            observation, reward, terminated, truncated, info = env.step(unflatten(mapped))
            rewards.append(float(reward) if isinstance(reward, float) else _number(reward))
            if self.after_each_step:
                self.after_each_step(env)
            if terminated or truncated:
                break

        return (
            *(array[: len(rewards)].copy() for array in self._arrays),
            np.array(rewards, np.float32),
            run,
            len(rewards),
            sum(rewards),
            bool(terminated),
            np.array(flatten(observation), np.float32),
        )

    def _checked_mask(self, info: dict[str, Any]) -> np.ndarray:
        if "action_mask" not in info:
            raise UsageError("env.action_mask=true, but the environment's info has no action_mask.")
        mask = flat_mask(info["action_mask"])
        self.env.actions.check_mask(mask)
        return mask


def _number(reward: Any) -> float:
    try:
        return float(np.asarray(reward).item())
    except (TypeError, ValueError):
        raise UsageError(
            f"The environment's reward must be one number, and it was {reward!r}."
        ) from None
