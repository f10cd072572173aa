"""Between Gymnasium's action spaces and the flat arrays that a policy works with."""

import math
from collections.abc import Callable, Iterator
from typing import Any

import numpy as np
from gymnasium import spaces

from pgrun.envs.actions import MAPPING, Actions
from pgrun.errors import UsageError

Space = spaces.Space[Any]
Path = tuple[Any, ...]  # the keys and indices that lead to a part of a space

# Environments often write "no bound" as the largest float32.
_UNBOUNDED = 1e30


class ActionAdapter:
    """A flat action holds the space's discrete parts in order, then its continuous ones."""

    def __init__(self, space: Space) -> None:
        leaves = [_supported(leaf) for _, leaf in leaves_of(space)]
        choices = [leaf for leaf in leaves if not isinstance(leaf, spaces.Box)]
        boxes = [leaf for leaf in leaves if isinstance(leaf, spaces.Box)]
        options = [option for choice in choices for option in options_of(choice)]
        mapping = [(option[0], 1, option[0], option[-1], False) for option in options]
        mapping += [entry for box in boxes for entry in _box_mapping(box)]
        self.actions = Actions(np.array([*map(len, options)], np.int64), np.array(mapping, MAPPING))
        self._space = space
        self._next = {False: 0, True: len(options)}
        self.unflatten = self._unflattener(space)

    def __reduce__(self) -> tuple[Any, ...]:
        return type(self), (self._space,)  # `unflatten` is a closure, which pickle refuses

    def _unflattener(self, space: Space) -> Callable[[np.ndarray], Any]:
        """A function from a flat, mapped action to a fresh member of `space`."""
        if isinstance(space, spaces.Tuple):
            parts = [self._unflattener(part) for part in space.spaces]
            return lambda flat: tuple(part(flat) for part in parts)
        if isinstance(space, spaces.Dict):
            named = {name: self._unflattener(part) for name, part in space.spaces.items()}
            return lambda flat: {name: part(flat) for name, part in named.items()}
        shape, dtype, is_box = space.shape or (), space.dtype, isinstance(space, spaces.Box)
        start = self._next[is_box]
        stop = self._next[is_box] = start + math.prod(shape)
        if isinstance(space, spaces.Discrete):
            return lambda flat: int(flat.item(start))
        if np.dtype(dtype).kind == "f":
            return lambda flat: flat[start:stop].astype(dtype).reshape(shape)
        return lambda flat: np.rint(flat[start:stop]).astype(dtype).reshape(shape)

    def flatten(self, action: Any) -> np.ndarray:
        if self._space.shape is not None:  # it has no parts
            return np.array(action, np.float64).ravel()
        pairs = sorted(
            _paired(self._space, action), key=lambda pair: isinstance(pair[0], spaces.Box)
        )
        return np.concatenate([np.ravel(value) for _, value in pairs], dtype=np.float64)


def leaves_of(space: Space, path: Path = ()) -> Iterator[tuple[Path, Space]]:
    if isinstance(space, spaces.Tuple | spaces.Dict):
        for key, part in space.items() if isinstance(space, spaces.Dict) else enumerate(space):
            yield from leaves_of(part, (*path, key))
    else:
        yield path, space


def _supported(leaf: Space) -> Space:
    if isinstance(leaf, spaces.Discrete | spaces.MultiDiscrete | spaces.MultiBinary | spaces.Box):
        return leaf
    raise UsageError(
        f"Actions of {leaf} are not supported. Add a wrapper, with env.wrappers, that offers "
        "Discrete, Box, MultiDiscrete or MultiBinary actions, or a Tuple or Dict of them."
    )


def _paired(space: Space, action: Any) -> Iterator[tuple[Space, Any]]:
    if isinstance(space, spaces.Tuple | spaces.Dict):
        keys: Any = space.keys() if isinstance(space, spaces.Dict) else range(len(space))
        for key in keys:
            yield from _paired(space[key], action[key])
    else:
        yield space, action


def options_of(space: Any) -> list[range]:
    """The values that each entry of a discrete space can take."""
    if isinstance(space, spaces.MultiBinary):
        return [range(2)] * math.prod(space.shape)
    counts = np.ravel(space.n if isinstance(space, spaces.Discrete) else space.nvec).tolist()
    firsts = np.ravel(space.start).tolist()
    return [range(first, first + count) for first, count in zip(firsts, counts, strict=True)]


def _box_mapping(box: spaces.Box) -> Iterator[Any]:
    """Draws of ±1 reach finite bounds. With one bound, a draw of 0 lies on it; with none, on 0."""
    for low, high in zip(box.low.ravel().tolist(), box.high.ravel().tolist(), strict=True):
        bounds = [bound for bound in (low, high) if abs(bound) < _UNBOUNDED]
        centre = sum(bounds) / len(bounds) if bounds else 0.0
        yield (
            centre,
            (high - low) / 2 if len(bounds) == 2 else 1.0,
            low,
            high,
            box.dtype.kind != "f",
        )
