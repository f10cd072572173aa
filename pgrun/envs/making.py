"""From settings to a Gymnasium environment, with the fix for each usual mistake."""

import contextlib
import warnings
from collections.abc import Iterator
from typing import Any

import gymnasium as gym

from pgrun.config.imports import built, import_module, instantiate
from pgrun.config.schema import EnvSettings
from pgrun.envs.factories import is_registered_name, local_factory
from pgrun.errors import UsageError, missing_extra, suggest
from pgrun.kernels.randomness import ENV_SETUP, derived_seed
from pgrun.system.generators import drew_since_seeding, seed_globals

Env = gym.Env[Any, Any]

_EXTRAS = {"box2d": "box2d", "mujoco": "mujoco", "pygame": "video"}
# The packages that register these ids when they are imported.
_PACKAGES = {"ALE/": "ale_py", "MiniGrid-": "minigrid", "BabyAI-": "minigrid"}


def make_env(settings: EnvSettings, seed: int, **extra: Any) -> Env:
    """Every instance for one run's `seed` draws the same global random numbers while it is made."""
    with _explaining(settings):
        seed_globals(derived_seed(0, ENV_SETUP, 1))  # a module is imported once, for every seed
        factory = unregistered_factory(settings.id)
        seed_globals(derived_seed(seed, ENV_SETUP), is_setup=True)
        kwargs = built(settings.kwargs) | extra
        if factory:
            env = factory(**kwargs)
        else:
            with warnings.catch_warnings():
                warnings.filterwarnings("ignore", ".*out of date", DeprecationWarning)
                limit = settings.max_episode_steps
                env = gym.make(settings.id, limit, disable_env_checker=True, **kwargs)
    if not isinstance(env, gym.Env):
        raise UsageError(f"env.id={settings.id} made a {type(env).__name__}, not a gymnasium.Env.")
    with contextlib.ExitStack() as on_error:
        on_error.callback(env.close)
        own_limit = factory and env.spec and env.spec.max_episode_steps
        if own_limit and own_limit < (settings.max_episode_steps or 0):
            raise UsageError(
                f"{settings.id} ends episodes at {own_limit} steps, before env.max_episode_steps. "
                "Raise the limit in the environment's code, or lower env.max_episode_steps."
            )
        for wrapper in settings.wrappers:
            env = instantiate(wrapper, env)
        on_error.pop_all()
    return env


def made_at_random(seed: int) -> bool:
    """Whether `make_env`, called just now with this seed, drew any random number."""
    return drew_since_seeding(derived_seed(seed, ENV_SETUP))


def unregistered_factory(env_id: str) -> Any:
    """The class or function that `module:Name` names, unless that is a registered id.

    `module:Name()` is never a registered id.
    """
    module_name, colon, name = env_id.partition(":")
    if not colon:
        return local_factory(env_id)
    module = import_module(module_name)
    if is_registered_name(name) or not (name := name.removesuffix("()")).isidentifier():
        return None
    if not callable(factory := getattr(module, name, None)):
        classes = [key for key, value in vars(module).items() if isinstance(value, type)]
        hint = suggest(name, classes) if classes else ""
        raise UsageError(f"{module_name} has no class, function or registered id {name}. {hint}")
    return factory


@contextlib.contextmanager
def _explaining(settings: EnvSettings) -> Iterator[None]:
    named = f"env.id={settings.id}"
    try:
        yield
    except gym.error.DependencyNotInstalled as error:
        raise explain_dependency(error) from None
    except gym.error.Error as error:
        raise UsageError(f"{named}: {_advice(settings.id, error)}") from None
    except ModuleNotFoundError as error:
        raise UsageError(
            f"{named}: {error.__cause__ or error}. Name a module without .py, and run pgrun from the "
            "folder that holds it, or install it."
        ) from None
    except SystemExit as error:
        raise UsageError(
            f"{named} called sys.exit({error.code!r}) while it was being created."
        ) from None
    except TypeError as error:
        problem = str(error).partition(" was raised from")[0]
        if "multiple values" in problem and "max_episode_steps" in problem:
            raise UsageError(
                "Type the limit as env.max_episode_steps, not in env.kwargs."
            ) from None
        if "keyword argument" not in problem and "missing" not in problem:
            raise
        raise UsageError(
            f"{named}: {problem}. Arguments are typed as +env.kwargs.NAME=VALUE."
        ) from None


def _advice(env_id: str, error: Exception) -> str:
    if ":" in env_id:
        return str(error)
    for prefix, package in _PACKAGES.items():
        if env_id.startswith(prefix):
            return f"name the package that registers it, as env.id={package}:{env_id}"
    return f"{error} If a package or a file of yours defines it, use env.id=module:{env_id}"


def explain_dependency(error: Exception) -> UsageError:
    for library, extra in _EXTRAS.items():
        if library in str(error).lower():
            return missing_extra("This environment", extra)
    return UsageError(str(error))


def layers(env: Env) -> Iterator[Env]:
    """Each wrapper from the outermost in, and then the environment itself."""
    while isinstance(env, gym.Wrapper):
        yield env
        env = env.env
    yield env
