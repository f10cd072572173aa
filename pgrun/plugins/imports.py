"""Import the Python code that settings name, and nothing else from the working directory."""

import contextlib
import copy
import functools
import importlib
import os
import pkgutil
import sys
from collections.abc import Iterator, Sequence
from importlib.machinery import ModuleSpec, PathFinder
from pathlib import Path
from types import FrameType, ModuleType
from typing import TYPE_CHECKING, Any

from pgrun.errors import UsageError

if TYPE_CHECKING:  # no library may be imported before the working directory is guarded
    from pgrun.config.schema import Plugin, Settings

# Frames that only pass on an import.
_MACHINERY = ("importlib", "_frozen_importlib", "_frozen_importlib_external", "pkgutil")
# The caller's own script, and the modules that import by name: a plug-in, an environment's module
# or entry point, and a `_target_` in Hydra's settings.
_HYDRA = "hydra._internal.utils"
_MAY_IMPORT = ("__main__", __name__, "gymnasium.envs.registration", _HYDRA)


def locate(plugin: "Plugin") -> Any:
    return _resolve(plugin.target or "")


def _resolve(target: str) -> Any:
    try:
        return pkgutil.resolve_name(target)
    except (ImportError, AttributeError, ValueError) as error:
        raise UsageError(
            f"Cannot import {target} ({error}). "
            "Name it as module.Class, with the module installed or in the working directory."
        ) from None


def import_module(name: str) -> ModuleType:
    """From here, an import may look in the working directory."""
    return importlib.import_module(name)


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
    kwargs = {key: built(item) for key, item in value.items()}
    if not kwargs.get("_target_"):
        return kwargs
    target, arguments = str(kwargs.pop("_target_")), kwargs.pop("_args_", ())
    if kwargs.pop("_partial_", False):
        return functools.partial(_resolve(target), *arguments, **kwargs)
    return _call(target, arguments, kwargs)


def _call(target: str, arguments: Sequence[Any], kwargs: dict[str, Any]) -> Any:
    function = _resolve(target)
    try:
        return function(*arguments, **kwargs)
    except TypeError as error:
        if error.__traceback__ and error.__traceback__.tb_next:  # raised inside, not by the call
            raise
        raise UsageError(
            f"{target}: {error}. Give its arguments as keys beside its _target_."
        ) from None


class _UsersModules:
    """Finds a module in `directory`, provided that users' settings or code asked for it.

    On `sys.path`, the directory would also answer every library's optional imports.
    """

    def __init__(self, directory: str) -> None:
        self.directory, self.is_on_path = directory, False

    def find_spec(
        self, name: str, path: Sequence[str] | None, target: Any = None
    ) -> ModuleSpec | None:
        if path is not None:  # a submodule, which its package finds
            return None
        frame = sys._getframe(1)
        while frame.f_back and _package_of(frame) in _MACHINERY:
            frame = frame.f_back
        spec = PathFinder.find_spec(name, [self.directory]) if self._may_import(frame) else None
        if spec and frame.f_globals.get("__name__") == _HYDRA and not self.is_on_path:
            # Launchers pickle Hydra's callbacks, for processes that inherit only sys.path.
            sys.path.append(self.directory)
            self.is_on_path = True
        return spec

    def _may_import(self, frame: FrameType) -> bool:
        is_unpickling = frame.f_code.co_name == "find_class"  # as in users' calls to torch.load
        if is_unpickling or frame.f_globals.get("__name__") in _MAY_IMPORT:
            return True
        # Not just any file below the directory, which may hold a virtual environment.
        package, file = _package_of(frame), Path(frame.f_globals.get("__file__") or "")
        if package in ("", "pgrun"):
            return False
        home = Path(self.directory, package)
        return file == home.with_suffix(".py") or file.is_relative_to(home)


def _package_of(frame: FrameType) -> str:
    return str(frame.f_globals.get("__name__", "")).partition(".")[0]


@contextlib.contextmanager
def working_directory_importable(directory: str | None = None) -> Iterator[None]:
    """For named code and its own imports. Installed modules come first."""
    finder = _UsersModules(directory or os.getcwd())
    # A notebook or `python -c` opens the working directory to every import, as "".
    places = [index for index, entry in enumerate(sys.path) if not entry]
    sys.path[:] = filter(None, sys.path)
    sys.meta_path.append(finder)
    importlib.invalidate_caches()
    try:
        yield
    finally:
        sys.meta_path.remove(finder)
        if finder.is_on_path:
            del sys.path[-1 - sys.path[::-1].index(finder.directory)]
        for index in places:
            sys.path.insert(index, "")


def check_trust(settings: "Settings", folder: Path, trust: bool) -> None:
    if (names := settings.imports()) and not trust:
        raise UsageError(
            f"Opening {folder} would import and run {', '.join(map(ascii, names))}. "
            "If you trust that code, pass --trust (from Python, trust=True)."
        )
