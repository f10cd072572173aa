"""Give an `env.id` to a class or function that was passed from Python, and find it by that id.

One that cannot be imported is known only to this process and those forked from it.
"""

import functools
import re
import weakref
from collections.abc import Callable
from typing import Any, NamedTuple

import gymnasium as gym

from pgrun.config.fingerprints import fingerprint, import_name
from pgrun.errors import UsageError

Factory = Callable[..., gym.Env[Any, Any]]

_LOCAL_ID = re.compile(r"\w+@[0-9a-f]{8}")


class _Local(NamedTuple):
    factory: Factory
    code: str  # its fingerprint, without data


_local: dict[str, _Local] = {}
_made: "weakref.WeakValueDictionary[int, Any]" = weakref.WeakValueDictionary()


def id_for(factory: Any) -> str:
    """`module:Name` if it can be imported. Otherwise its name and digest, as in Shop@1f0c93ab."""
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
    _local[env_id] = _Local(factory, fingerprint(factory, code_only=True))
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
    factory, code = _local[env_id]
    if fingerprint(factory, code_only=True) != code:
        raise UsageError(
            f"Code that the environment {env_id} calls has been redefined since training. "
            "Run its earlier definition again, or train anew."
        )
    return functools.partial(_new_instance, env_id, factory)


def _new_instance(env_id: str, factory: Factory, /, **kwargs: Any) -> gym.Env[Any, Any]:
    env = factory(**kwargs)
    if isinstance(env, gym.Env):
        if id(env.unwrapped) in _made:  # episodes that are played side by side would be mixed up
            raise UsageError(
                f"{env_id} returned the same environment twice. Make a new one inside the function."
            )
        _made[id(env.unwrapped)] = env.unwrapped
    return env
