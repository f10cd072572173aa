"""Import the Python code that settings name, and call it with their arguments.

The working directory joins the end of `sys.path` when such code is first needed, and not before. So
a command on someone else's run, which names no code or is not trusted, never imports from there.
"""

import contextlib
import copy
import functools
import importlib
import os
import pkgutil
import re
import sys
from collections.abc import Iterator, Sequence
from contextvars import ContextVar
from pathlib import Path
from types import ModuleType
from typing import TYPE_CHECKING, Any

from pgrun.messages import UsageError, advice

if TYPE_CHECKING:  # no library may be imported before the working directory is guarded
    from pgrun.config.schema import Plugin, Settings

_restoring: ContextVar[contextlib.ExitStack] = ContextVar("restoring")


@contextlib.contextmanager
def guarded_path() -> Iterator[None]:
    """For one call of pgrun. A notebook or `python -c` has the working directory first, as ""."""
    with contextlib.ExitStack() as stack:
        while "" in sys.path:
            stack.callback(sys.path.insert, sys.path.index(""), "")
            sys.path.remove("")
        stack.callback(_restoring.reset, _restoring.set(stack))
        yield


def open_working_directory(directory: str | None = None) -> None:
    """Until this call of pgrun ends. Installed modules come first."""
    if (directory := directory or os.getcwd()) not in sys.path:
        sys.path.append(directory)
        importlib.invalidate_caches()
        if stack := _restoring.get(None):
            stack.callback(sys.path.remove, directory)


def check_trust(settings: "Settings", folder: Path, trust: bool) -> None:
    if (names := settings.imports()) and not trust:
        raise UsageError(
            f"Opening {folder} would import and run {', '.join(map(ascii, names))}. "
            f"If you trust that code, pass {advice('--trust', 'trust=True')}."
        )


def import_module(name: str) -> ModuleType:
    open_working_directory()
    return importlib.import_module(name)


def refuse_hidden_module(target: str) -> None:
    """For a name that was not found: the user's file may be behind an installed module."""
    name = re.split("[.:]", target)[0]
    found = getattr(sys.modules.get(name), "__file__", None) or "Python itself"
    if (
        name in sys.modules
        and (own := Path(f"{name}.py").absolute()).is_file()
        and own != Path(found)
    ):
        raise UsageError(
            f"Your {name}.py has the same name as a module in {found}. Rename your file."
        )


def locate(target: str) -> Any:
    open_working_directory()
    try:
        return pkgutil.resolve_name(target)
    except (ImportError, AttributeError, ValueError) as error:
        refuse_hidden_module(target)
        raise UsageError(
            f"Cannot import {target} ({error}). "
            "Name it as module.Class, with the module installed or in the working directory."
        ) from None


def instantiate(plugin: "Plugin", *arguments: Any) -> Any:
    return _call(plugin.target or "", arguments, built(plugin.kwargs))


def built(value: Any) -> Any:
    """A copy of some kwargs, so that users' code cannot edit the settings.

    As in Hydra, a mapping with a `_target_` becomes the result of that call. `_args_` lists its
    positional arguments, and `_partial_: true` gives the function without calling it.
    """
    if isinstance(value, list | tuple):
        return type(value)(map(built, value))
    if not isinstance(value, dict):
        return copy.deepcopy(value)
    if (text := text_from_env(value)) is not None:
        return text
    kwargs = {key: built(item) for key, item in value.items()}
    if not kwargs.get("_target_"):
        return kwargs
    target, arguments = str(kwargs.pop("_target_")), kwargs.pop("_args_", ())
    if kwargs.pop("_partial_", False):
        return functools.partial(locate(target), *arguments, **kwargs)
    return _call(target, arguments, kwargs)


def text_from_env(value: Any) -> str | None:
    """What an argument stands for, if it is one that the process's environment gives."""
    from pgrun.config.schema import FROM_ENV

    if not (isinstance(value, dict) and value.keys() == {FROM_ENV}):
        return None
    try:
        return re.sub(r"\$\{oc\.env:(\w+)\}", lambda name: os.environ[name[1]], value[FROM_ENV])
    except KeyError as error:
        name = error.args[0]
        raise UsageError(
            f"An argument reads {name}, whose value is not saved. Set {name}."
        ) from None


def _call(target: str, arguments: Sequence[Any], kwargs: dict[str, Any]) -> Any:
    function = locate(target)
    try:
        return function(*arguments, **kwargs)
    except TypeError as error:
        if error.__traceback__ and error.__traceback__.tb_next:  # raised inside, not by the call
            raise
        raise UsageError(
            f"{target}: {error}. Give its arguments as keys beside its _target_."
        ) from None
