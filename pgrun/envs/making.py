"""From settings to a Gymnasium environment, with the fix for each usual mistake."""

import contextlib
import functools
import importlib.util
import re
import warnings
import weakref
from collections.abc import Callable, Iterator
from typing import Any

import gymnasium as gym

from pgrun.config.schema import EnvSettings
from pgrun.kernels.randomness import ENV_SETUP, derived_seed
from pgrun.messages import UsageError, advice, environment, missing_extra, notify, suggest
from pgrun.plugins.digests import fingerprint, import_name
from pgrun.plugins.generators import drew_since_seeding, seed_globals
from pgrun.plugins.imports import built, import_module, instantiate, refuse_hidden_module

Env = gym.Env[Any, Any]

OLD_GYM = (
    "reset(seed=None, options=None) must return (observation, info), "
    "and step must return (observation, reward, terminated, truncated, info)."
)
_IMPORTS_GYM = (
    "is written for the old gym. Change `import gym` to `import gymnasium as gym`, and `from gym` to "
    f"`from gymnasium`. Then {OLD_GYM}"
)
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
            with warnings.catch_warnings(), _quiet_mujoco(settings.id):
                warnings.filterwarnings("ignore", ".*out of date", DeprecationWarning)
                limit = settings.max_episode_steps
                env = gym.make(settings.id, limit, disable_env_checker=True, **kwargs)
    if any(kind.__module__.startswith("gym.") for kind in type(env).__mro__):
        raise UsageError(f"env.id={settings.id} {_IMPORTS_GYM}")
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


@contextlib.contextmanager
def _quiet_mujoco(env_id: str) -> Iterator[None]:
    """It warns, for each instance, of what Gymnasium's own model files use. No user can act on that."""
    entry = str(getattr(gym.registry.get(env_id), "entry_point", ""))
    with contextlib.ExitStack() as stack:
        if entry.startswith("gymnasium.envs.mujoco") and importlib.util.find_spec("mujoco"):
            mujoco = importlib.import_module("mujoco")
            stack.callback(mujoco.set_mju_user_warning, mujoco.get_mju_user_warning())
            mujoco.set_mju_user_warning(lambda text: None if "deprecated" in text else notify(text))
        yield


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
        refuse_hidden_module(module_name)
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
        refuse_hidden_module(settings.id)
        raise UsageError(f"{named}: {_advice(settings.id, error)}") from None
    except ModuleNotFoundError as error:
        if getattr(error.__cause__ or error, "name", None) == "gym":
            raise UsageError(f"{named} {_IMPORTS_GYM}") from None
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
        form = advice("+env.kwargs.NAME=VALUE", '{"env.kwargs.NAME": value}')
        raise UsageError(f"{named}: {problem}. Give its arguments as {form}.") from None


def _advice(env_id: str, error: Exception) -> str:
    if ":" in env_id:
        return str(error)
    for prefix, package in _PACKAGES.items():
        if env_id.startswith(prefix):
            return f"name the package that registers it, as {environment(f'{package}:{env_id}')}"
    return (
        f"{error} If a package or a file of yours defines it, use {environment(f'module:{env_id}')}"
    )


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


Factory = Callable[..., gym.Env[Any, Any]]

_LOCAL_ID = re.compile(r"\w+@[0-9a-f]{8}")


_local: dict[str, Factory] = {}
_made: "weakref.WeakValueDictionary[int, Any]" = weakref.WeakValueDictionary()


def id_for(factory: Any) -> str:
    """The `env.id` of a class or function from Python: `module:Name` if it can be imported.

    Otherwise its name and digest, as in Shop@1f0c93ab, which only this process and its forks know.
    """
    if isinstance(factory, gym.Env):
        name = type(factory.unwrapped).__name__
        raise UsageError(
            f"env is an instance, but each run needs its own. Pass the class, as env={name}, or a "
            f"function that makes one, as env=lambda: {name}(...)."
        )
    if not callable(factory):
        raise UsageError(
            f"env cannot be a {type(factory).__name__}. Pass a gymnasium.Env class, a function that "
            'makes one, or an id such as "Taxi-v4".'
        )
    if named := import_name(factory):
        return f"{named}()" if is_registered_name(named.partition(":")[2]) else named
    env_id = f"{_name_of(factory)}@{fingerprint(factory)}"
    _local[env_id] = factory
    return env_id


def is_registered_name(name: str) -> bool:
    """Whether Gymnasium would take `name` for an id that lacks its version."""
    return any(spec.name == name and not spec.namespace for spec in gym.registry.values())


def _name_of(factory: Any) -> str:
    if isinstance(factory, functools.partial):
        return _name_of(factory.func)
    name = getattr(factory, "__name__", type(factory).__name__)
    if name == "<lambda>":  # the class that it calls says more
        for called in map(factory.__globals__.get, factory.__code__.co_names):
            is_env = isinstance(called, type) and issubclass(called, gym.Env)
            if is_env and not issubclass(called, gym.Wrapper):
                return called.__name__
    return re.sub(r"\W", "", name) or "env"


def is_local(env_id: str) -> bool:
    return bool(_LOCAL_ID.fullmatch(env_id))


def local_factory(env_id: str) -> Factory | None:
    """None for any other kind of id."""
    if not is_local(env_id):
        return None
    if env_id not in _local:
        raise UsageError(
            f"The environment {env_id} was passed to pgrun.train in another process, and cannot be "
            "imported. Define it at the top level of a module, and train with that."
        )
    return functools.partial(_new_instance, env_id, _local[env_id])


def present_id(env_id: str) -> str:
    """Another, if it was passed from Python and anything that it refers to has changed since."""
    return id_for(_local[env_id]) if env_id in _local else env_id


def _new_instance(env_id: str, factory: Factory, /, **kwargs: Any) -> gym.Env[Any, Any]:
    env = factory(**kwargs)
    if isinstance(env, gym.Env):
        if id(env.unwrapped) in _made:  # episodes that are played side by side would be mixed up
            raise UsageError(
                f"{env_id} returned the same environment twice. Make a new one inside the function."
            )
        _made[id(env.unwrapped)] = env.unwrapped
    return env
