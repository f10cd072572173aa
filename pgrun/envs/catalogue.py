"""What pgrun needs to know about an environment before it plays it."""

import contextlib
import dataclasses
import math
from typing import Any

import gymnasium as gym

from pgrun.config.schema import SUCCESS, EnvSettings
from pgrun.envs import acrobot, cartpole, corridor, mountain_car, pendulum  # noqa: F401 (registers)
from pgrun.envs.action_spaces import ActionAdapter
from pgrun.envs.actions import Actions
from pgrun.envs.dynamics import Dynamics, DynamicsEnv
from pgrun.envs.making import Env, layers, make_env, unregistered_factory
from pgrun.envs.observations import observation_shape
from pgrun.system.generators import globals_preserved

# For those of Gymnasium's own that register no limit, such as CliffWalking, which can be endless.
GYMNASIUM_EPISODE_LIMIT = 1000

# Keyed by class, not id, so that another id for the same physics gains too, and a subclass does not.
COMPILED = {
    "gymnasium.envs.classic_control.cartpole.CartPoleEnv": cartpole.DYNAMICS,
    "gymnasium.envs.classic_control.acrobot.AcrobotEnv": acrobot.DYNAMICS,
    "gymnasium.envs.classic_control.pendulum.PendulumEnv": pendulum.DYNAMICS,
    "gymnasium.envs.classic_control.mountain_car.MountainCarEnv": mountain_car.DISCRETE,
    "gymnasium.envs.classic_control.continuous_mountain_car.Continuous_MountainCarEnv": (
        mountain_car.CONTINUOUS
    ),
}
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
    observation_shape: tuple[int, ...]
    actions: Actions
    max_episode_steps: int | None
    solved_at: float | None
    has_mask: bool
    info_keys: tuple[str, ...]  # to read at each episode's end
    dynamics: Dynamics | None  # None where Gymnasium's own object must be stepped
    is_gymnasiums: bool  # wrappers and all, and known to depend only on its seed and actions
    is_stateless: bool  # known or said to be
    modules: tuple[str, ...]  # that define it and its wrappers
    normalises_observations: bool  # in a wrapper that goes on learning

    @property
    def observation_size(self) -> int:
        return math.prod(self.observation_shape)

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
        *wrappers, core = layers(env)
        spec = gym.registry.get(core.spec.id) if core.spec else None
        # A factory's own TimeLimit truncates its episodes without our help.
        is_registered = not unregistered_factory(settings.id)
        limit = spec.max_episode_steps if spec and is_registered else None
        if is_registered and _module(core).startswith("gymnasium."):
            limit = limit or GYMNASIUM_EPISODE_LIMIT
        threshold = spec.reward_threshold if spec else None
        is_known = all(map(is_known_stateless, layers(env)))
        is_gymnasiums = is_known and type(core) is not DynamicsEnv
        dynamics = _dynamics(env, settings) if is_registered else None
        return EnvFacts(
            env.observation_space,
            env.action_space,
            observation_shape(env.observation_space),
            ActionAdapter(env.action_space).actions,
            max_episode_steps=settings.max_episode_steps or limit,
            solved_at=threshold if settings.solved_at is None else settings.solved_at,
            has_mask=settings.action_mask,
            info_keys=tuple(dict.fromkeys([*settings.log_info, *[SUCCESS] * (not is_known)])),
            dynamics=dynamics,
            is_gymnasiums=is_gymnasiums,
            modules=(
                *map(_module, layers(env)),
                *([core.dynamics.step.__module__] if isinstance(core, DynamicsEnv) else []),
            ),
            is_stateless=bool(
                dynamics or (is_known if settings.stateless is None else settings.stateless)
            ),
            normalises_observations=any(
                wrapper.update_running_mean
                for wrapper in _has(wrappers, gym.wrappers.NormalizeObservation)
            ),
        )


def _module(layer: Env) -> str:
    return type(layer).__module__


def _has(wrappers: list[Env], kind: Any) -> list[Any]:
    return [wrapper for wrapper in wrappers if isinstance(wrapper, kind)]


def is_known_stateless(layer: Env) -> bool:
    """Of one wrapper, or of the environment beneath them all."""
    name = type(layer).__name__
    if isinstance(layer, gym.Wrapper):
        return _module(layer).startswith("gymnasium.") and name in _STATELESS_WRAPPERS
    is_gymnasiums = _module(layer).startswith("gymnasium.envs.")
    # BipedalWalker keeps its physics world over a reset.
    return type(layer) is DynamicsEnv or (is_gymnasiums and name != "BipedalWalker")


def _dynamics(env: Env, settings: EnvSettings) -> Dynamics | None:
    """Compiled dynamics, provided that nothing could make the environment differ from them."""
    core = env.unwrapped
    if not settings.compiled or settings.action_mask or settings.wrappers:
        return None
    if not core.spec or core.spec.kwargs:
        return None
    if {*map(type, layers(env))} - {
        gym.wrappers.TimeLimit,
        gym.wrappers.OrderEnforcing,
        type(core),
    }:
        return None
    if type(core) is DynamicsEnv:
        core.rehearse()
        return core.dynamics
    # A factory function might have changed the object that it returns.
    is_plain = isinstance(core.spec.entry_point, type) or str(core.spec.entry_point).endswith(
        f":{type(core).__name__}"
    )
    return COMPILED.get(f"{type(core).__module__}.{type(core).__name__}") if is_plain else None
