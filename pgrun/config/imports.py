"""Import the Python code that settings name."""

import contextlib
import copy
import importlib
import os
import pkgutil
import sys
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from pgrun.config.schema import Plugin, Settings
from pgrun.errors import UsageError


def locate(plugin: Plugin) -> Any:
    try:
        return pkgutil.resolve_name(plugin.target or "")
    except (ImportError, AttributeError, ValueError) as error:
        raise UsageError(
            f"Cannot import {plugin.target} ({error}). "
            "Name it as module.Class, with the module installed or in the working directory."
        ) from None


def instantiate(plugin: Plugin, *arguments: Any) -> Any:
    """Users' code gets a copy of its kwargs, so that it cannot edit the settings."""
    return locate(plugin)(*arguments, **copy.deepcopy(plugin.kwargs))


@contextlib.contextmanager
def working_directory_importable(directory: str | None = None) -> Iterator[None]:
    """Last on the path, so that a stray file there cannot stand in for a library."""
    entry = directory or os.getcwd()
    sys.path.append(entry)
    importlib.invalidate_caches()
    try:
        yield
    finally:
        del sys.path[-1 - sys.path[::-1].index(entry)]


def check_trust(settings: Settings, folder: Path, trust: bool) -> None:
    if (names := settings.imports()) and not trust:
        raise UsageError(
            f"Opening {folder} would import and run {', '.join(map(ascii, names))}. "
            "If you trust that code, pass --trust (from Python, trust=True)."
        )
