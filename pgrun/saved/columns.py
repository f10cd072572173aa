"""Which part of a space each column of a flat observation, action or mask holds."""

import math
from collections.abc import Iterable, Iterator
from typing import Any

import numpy as np
from gymnasium import spaces

from pgrun.envs.actions import Path, Space, leaves_of, options_of

# name, path, start, stop and encoding; and `shape`, or `first`, the value of the first column.
Columns = dict[str, Any]


def observation_columns(space: Space) -> list[Columns]:
    """In the order of `gymnasium.spaces.flatten`."""

    def parts() -> Iterator[tuple[Path, int, Columns]]:
        for path, leaf in leaves_of(space):
            if isinstance(leaf, spaces.Discrete | spaces.MultiDiscrete):
                yield from _each_option(path, leaf, "one-hot")
            elif isinstance(leaf, spaces.Box | spaces.MultiBinary):
                yield _as_is(path, leaf)
            else:
                yield path, spaces.flatdim(leaf), {"encoding": "gymnasium.spaces.flatten"}

    return _numbered(parts())


def action_columns(space: Space) -> list[Columns]:
    """Discrete parts first, then each Box."""
    leaves = sorted(leaves_of(space), key=lambda pair: isinstance(pair[1], spaces.Box))
    return _numbered(_as_is(path, leaf) for path, leaf in leaves)


def mask_columns(space: Space) -> list[Columns]:
    """Of an action space: a flag for each option of each discrete part."""
    choices = [(path, leaf) for path, leaf in leaves_of(space) if not isinstance(leaf, spaces.Box)]
    return _numbered(part for path, leaf in choices for part in _each_option(path, leaf, "flags"))


def _as_is(path: Path, leaf: Space) -> tuple[Path, int, Columns]:
    shape = leaf.shape or ()
    return path, math.prod(shape), {"encoding": "as is", "shape": list(shape)}


def _each_option(path: Path, leaf: Space, encoding: str) -> Iterator[tuple[Path, int, Columns]]:
    for index, options in zip(np.ndindex(leaf.shape or ()), options_of(leaf), strict=True):
        yield (*path, *index), len(options), {"encoding": encoding, "first": options.start}


def _numbered(parts: Iterable[tuple[Path, int, Columns]]) -> list[Columns]:
    numbered, start = [], 0
    for path, width, details in parts:
        name = "".join(f".{key}" if isinstance(key, str) else f"[{key}]" for key in path)
        place = {"name": name.removeprefix("."), "path": list(path)}
        numbered.append(place | {"start": start, "stop": start + width} | details)
        start += width
    return numbered
