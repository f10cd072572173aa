"""What pgrun needs to know about an environment before it plays it."""

import contextlib
import dataclasses
import functools
import math
from collections.abc import Mapping
from typing import Any

import gymnasium as gym
import numpy as np
from msgspec.structs import replace

from pgrun.config.schema import SUCCESS, EnvSettings
from pgrun.envs.actions import ActionAdapter, Actions
from pgrun.envs.builtin import COMPILED, class_name, dynamics_for
from pgrun.envs.dynamics import Dynamics, DynamicsEnv
from pgrun.envs.making import Env, layers, made_at_random, make_env, unregistered_factory
from pgrun.envs.observations import Image, largest_image, observation_shape
from pgrun.envs.saved_spaces import Spaces
from pgrun.plugins.digests import CODE, Digests, code_digests, data_digests, fingerprint
from pgrun.plugins.generators import globals_preserved
from pgrun.system.processes import with_variables

# For those of Gymnasium's own that register no limit, such as CliffWalking, which can be endless.
GYMNASIUM_EPISODE_LIMIT = 1000

# Gymnasium's wrappers that carry nothing over a reset, and call no function of the user's.
_STATELESS_WRAPPERS = {
    "ClipAction", "ClipReward", "DelayObservation", "DiscretizeAction", "DiscretizeObservation",
    "DtypeObservation", "FilterObservation", "FlattenObservation", "FrameStackObservation",
    "GrayscaleObservation", "OrderEnforcing", "PassiveEnvChecker", "RecordEpisodeStatistics",
    "RescaleAction", "RescaleObservation", "ReshapeObservation", "ResizeObservation",
    "StickyAction", "TimeAwareObservation", "TimeLimit",
}  # fmt: skip


@dataclasses.dataclass(frozen=True)
class EnvFacts:
    observation_space: gym.Space[Any]
    action_space: gym.Space[Any]
    actions: Actions
    max_episode_steps: int | None
    solved_at: float | None
    has_mask: bool
    as_index: bool = False  # a Discrete observation is given as its number
    info_keys: tuple[str, ...] = ()  # to read at each episode's end
    dynamics: Dynamics | None = None  # None where Gymnasium's own object must be stepped
    # Wrappers and all, and known to depend only on its seed and actions.
    is_gymnasium_only: bool = False
    is_stateless: bool = False  # known or said to be
    unsaved: tuple[str, ...] = ()  # the layers that may keep state, but have no state_dict
    digests: Digests = dataclasses.field(default_factory=dict)  # of the user's code and data in it
    normalises_observations: bool = False  # in a wrapper that goes on learning

    def completing(self, settings: EnvSettings) -> EnvSettings:
        """With what the environment registers in place of each null."""
        return replace(settings, max_episode_steps=self.max_episode_steps, solved_at=self.solved_at)

    @property
    def spaces(self) -> Spaces:
        return Spaces(self.observation_space, self.action_space)

    @functools.cached_property
    def states(self) -> int:
        """How many there are, if they are given by number."""
        return gym.spaces.flatdim(self.observation_space) if self.as_index else 0

    @functools.cached_property
    def observation_shape(self) -> tuple[int, ...]:
        return (1,) if self.as_index else observation_shape(self.observation_space)

    @property
    def observation_size(self) -> int:
        return math.prod(self.observation_shape)

    @property
    def observation_dtype(self) -> np.dtype[Any]:
        """A Box's own, if that is smaller than float32 and holds whole numbers."""
        own = np.dtype(
            self.observation_space.dtype
            if isinstance(self.observation_space, gym.spaces.Box)
            else np.float32
        )
        return own if own.kind in "biu" and own.itemsize < 4 else np.dtype(np.float32)

    @property
    def image(self) -> Image | None:
        return largest_image(self.observation_space)

    @property
    def values_per_step(self) -> int:
        """Roughly how many numbers a batch holds for each step."""
        return self.observation_size + self.actions.outputs + 8

    @property
    def likely_length(self) -> int:
        """Of an episode, for sizing buffers. A huge limit is seldom reached."""
        return min(self.max_episode_steps or 1000, 1000)


def inspect_env(settings: EnvSettings) -> EnvFacts:
    with globals_preserved(), contextlib.closing(make_env(settings, seed=0)) as env:
        # Each seed then has a task of its own, such as a random map, which one table cannot hold.
        varies = bool(settings.kwargs) and made_at_random(seed=0)
        core = env.unwrapped
        spec = gym.registry.get(core.spec.id) if core.spec else None
        # A factory's own TimeLimit truncates its episodes without our help.
        is_registered = not unregistered_factory(settings.id)
        limit = spec.max_episode_steps if spec and is_registered else None
        if is_registered and _module(core).startswith("gymnasium."):
            limit = limit or GYMNASIUM_EPISODE_LIMIT
        threshold = spec.reward_threshold if spec else None
        is_known = all(map(is_known_stateless, layers(env)))
        is_gymnasium_only = is_known and type(core) is not DynamicsEnv
        dynamics = dynamics_for(env, settings) if is_registered and not varies else None
        unasked = core.dynamics.logged if isinstance(core, DynamicsEnv) else ()
        is_stateless = bool(
            dynamics or (is_known if settings.stateless is None else settings.stateless)
        )
        observation_shape(env.observation_space)  # which refuses one that has no fixed size
        unsaved = [one for one in layers(env) if not (is_known_stateless(one) or saves_state(one))]
        return EnvFacts(
            env.observation_space,
            env.action_space,
            ActionAdapter(env.action_space).actions,
            max_episode_steps=settings.max_episode_steps or limit,
            solved_at=threshold if settings.solved_at is None else settings.solved_at,
            has_mask=bool(settings.action_mask),
            as_index=settings.as_index,
            info_keys=tuple(
                dict.fromkeys([*settings.log_info, *unasked, *[SUCCESS] * (not is_known)])
            ),
            dynamics=dynamics,
            is_gymnasium_only=is_gymnasium_only,
            digests=_code_digests(env, settings),
            is_stateless=is_stateless,
            unsaved=() if is_stateless else tuple(type(layer).__name__ for layer in unsaved[::-1]),
            normalises_observations=any(
                isinstance(layer, gym.wrappers.NormalizeObservation) and layer.update_running_mean
                for layer in layers(env)
            ),
        )


def _code_digests(env: Env, settings: EnvSettings) -> Digests:
    names = [*map(_module, layers(env)), *settings.imports()]
    if isinstance(env.unwrapped, DynamicsEnv):
        names.append(env.unwrapped.dynamics.step.__module__)
    # The calling script or notebook has no digest as a module.
    own = [layer for layer in layers(env) if _module(layer) == "__main__"]
    classes = {CODE + class_name(layer): fingerprint(type(layer), code_only=True) for layer in own}
    return code_digests(names) | classes


class EnvCatalogue:
    """Makes each distinct environment once, and reads the files that its arguments name."""

    def __init__(self) -> None:
        self._known: dict[str, EnvFacts] = {}

    def __call__(self, settings: EnvSettings, variables: Mapping[str, str] = {}) -> EnvFacts:
        """The same id may make another environment under other variables."""
        if settings.as_index:
            facts = self(replace(settings, as_index=False), variables)
            return dataclasses.replace(facts, as_index=True)
        if (key := repr((settings, variables))) not in self._known:
            with with_variables(variables):
                data = data_digests("env.kwargs", settings.kwargs)
                data |= data_digests("env.wrappers", [w.kwargs for w in settings.wrappers])
                facts = inspect_env(settings)
            facts = dataclasses.replace(facts, digests=facts.digests | data)
            self._known[key] = self._known[repr((facts.completing(settings), variables))] = facts
        return self._known[key]


def facts_from_spaces(spaces: Spaces, settings: EnvSettings) -> EnvFacts:
    """Enough to build a policy, but not to play."""
    return EnvFacts(
        spaces.observation,
        spaces.action,
        ActionAdapter(spaces.action).actions,
        settings.max_episode_steps,
        settings.solved_at,
        bool(settings.action_mask),
        settings.as_index,
    )


def _module(layer: Env) -> str:
    return type(layer).__module__


def saves_state(layer: Env) -> bool:
    return hasattr(type(layer), "state_dict") and hasattr(type(layer), "load_state_dict")


def is_known_stateless(layer: Env) -> bool:
    """Of one wrapper, or of the environment beneath them all."""
    name = type(layer).__name__
    if isinstance(layer, gym.Wrapper):
        return _module(layer).startswith("gymnasium.") and name in _STATELESS_WRAPPERS
    is_gymnasium_only = (
        _module(layer).startswith("gymnasium.envs.") or class_name(layer) in COMPILED
    )
    # BipedalWalker keeps its physics world over a reset.
    return type(layer) is DynamicsEnv or (is_gymnasium_only and name != "BipedalWalker")
