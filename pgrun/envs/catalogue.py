"""From settings to an environment: the Gymnasium object, and what pgrun needs to know about it."""

import contextlib
import copy
import dataclasses
import math
import warnings
from typing import Any

import gymnasium as gym

from pgrun.config.imports import instantiate
from pgrun.config.schema import EnvSettings
from pgrun.envs import acrobot, cartpole, corridor, mountain_car, pendulum  # noqa: F401 (registers)
from pgrun.envs.action_spaces import ActionAdapter
from pgrun.envs.actions import Actions
from pgrun.envs.dynamics import Dynamics, DynamicsEnv
from pgrun.envs.observations import observation_shape
from pgrun.errors import UsageError, missing_extra

DEFAULT_EPISODE_LIMIT = 1000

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
_EXTRAS = {"box2d": "box2d", "mujoco": "mujoco", "pygame": "video"}


@dataclasses.dataclass(frozen=True)
class EnvFacts:
    observation_space: gym.Space[Any]
    action_space: gym.Space[Any]
    observation_shape: tuple[int, ...]
    actions: Actions
    max_episode_steps: int
    solved_at: float | None
    has_mask: bool
    dynamics: Dynamics | None  # None where Gymnasium's own object must be stepped

    @property
    def observation_size(self) -> int:
        return math.prod(self.observation_shape)

    @property
    def values_per_step(self) -> int:
        """Roughly how many numbers a batch holds for each step."""
        return self.observation_size + self.actions.outputs + 8


def make_env(settings: EnvSettings, **extra: Any) -> gym.Env[Any, Any]:
    kwargs = copy.deepcopy(settings.kwargs) | extra
    try:
        with warnings.catch_warnings():
            warnings.filterwarnings("ignore", message=".*out of date", category=DeprecationWarning)
            env = gym.make(
                settings.id, settings.max_episode_steps, disable_env_checker=True, **kwargs
            )
    except gym.error.DependencyNotInstalled as error:
        raise explain_dependency(error) from None
    except gym.error.Error as error:
        raise UsageError(
            f"env.id={settings.id}: {error} For an environment of your own, use env.id=module:Id."
        ) from None
    except ModuleNotFoundError as error:
        raise UsageError(
            f"env.id={settings.id}: {error.__cause__ or error}. Name a module without .py, and run "
            "pgrun from the folder that holds it, or install it."
        ) from None
    except TypeError as error:
        if "keyword argument" not in str(error):
            raise
        raise UsageError(f"env.kwargs: {str(error).partition(' was raised from')[0]}") from None
    for wrapper in settings.wrappers:
        env = instantiate(wrapper, env)
    return env


def explain_dependency(error: Exception) -> UsageError:
    for library, extra in _EXTRAS.items():
        if library in str(error).lower():
            return missing_extra("This environment", extra)
    return UsageError(str(error))


def inspect_env(settings: EnvSettings) -> EnvFacts:
    with contextlib.closing(make_env(settings)) as env:
        spec = gym.spec(env.unwrapped.spec.id) if env.unwrapped.spec else None
        limit = settings.max_episode_steps or (spec and spec.max_episode_steps)
        threshold = spec.reward_threshold if spec else None
        return EnvFacts(
            env.observation_space,
            env.action_space,
            observation_shape(env.observation_space),
            ActionAdapter(env.action_space).actions,
            limit or DEFAULT_EPISODE_LIMIT,
            threshold if settings.solved_at is None else settings.solved_at,
            settings.action_mask,
            _dynamics(env, settings),
        )


def _dynamics(env: gym.Env[Any, Any], settings: EnvSettings) -> Dynamics | None:
    """Compiled dynamics, provided that nothing could make the environment differ from them."""
    core = env.unwrapped
    if not settings.compiled or settings.action_mask or settings.wrappers:
        return None
    if not core.spec or core.spec.kwargs:
        return None
    while isinstance(env, gym.Wrapper):
        if type(env) not in (gym.wrappers.TimeLimit, gym.wrappers.OrderEnforcing):
            return None
        env = env.env
    if type(core) is DynamicsEnv:
        core.rehearse()
        return core.dynamics
    # A factory function might have changed the object that it returns.
    is_plain = isinstance(core.spec.entry_point, type) or str(core.spec.entry_point).endswith(
        f":{type(core).__name__}"
    )
    return COMPILED.get(f"{type(core).__module__}.{type(core).__name__}") if is_plain else None
