"""From an environment's observations and rewards to numbers, refusing those that do not fit."""

import functools
import math
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import numpy as np
from gymnasium import spaces

from pgrun.messages import UsageError

Space = spaces.Space[Any]
Flattener = Callable[[Any], np.ndarray]
Path = tuple[Any, ...]  # the keys and indices that lead to a part of a space


def leaves_of(space: Space, path: Path = ()) -> Iterator[tuple[Path, Space]]:
    if isinstance(space, spaces.Tuple | spaces.Dict):
        for key, part in space.items() if isinstance(space, spaces.Dict) else enumerate(space):
            yield from leaves_of(part, (*path, key))
    else:
        yield path, space


class Image(NamedTuple):
    """Or a stack of images, within a flat observation."""

    shape: tuple[int, ...]
    start: int = 0
    has_bytes: bool = False

    @property
    def columns(self) -> slice:
        return slice(self.start, self.start + math.prod(self.shape))


def largest_image(space: Space) -> Image | None:
    """A Box of three or four axes. It may be a part of a Dict or Tuple."""
    images, start = [], 0
    for _, leaf in leaves_of(space):
        if isinstance(leaf, spaces.Box) and len(leaf.shape) in (3, 4):
            images.append(Image(leaf.shape, start, leaf.dtype == np.uint8))
        start += spaces.flatdim(leaf)
    return max(images, key=lambda image: math.prod(image.shape), default=None)


def observation_shape(space: Space) -> tuple[int, ...]:
    """A Box keeps its shape, for the sake of convolutions; anything else is flattened."""
    if not _is_flattenable(space):
        parts = space.items() if isinstance(space, spaces.Dict) else ()
        if usable := ",".join(str(key) for key, part in parts if _is_flattenable(part)):
            raise UsageError(
                "Some parts of the observation have no fixed size. Keep the others with "
                f"'env.wrappers=[{{_target_:gymnasium.wrappers.FilterObservation,filter_keys:[{usable}]}}]'"
            )
        raise UsageError(
            f"Observations of {type(space).__name__} have no fixed size. Add a wrapper that makes "
            "them a Box, with env.wrappers."
        )
    if isinstance(space, spaces.Box) and space.shape:
        return space.shape
    return (spaces.flatdim(space),)


def _is_flattenable(space: Space) -> bool:
    try:
        return space.is_np_flattenable
    except NotImplementedError:  # a space of some package's own
        return False


def as_array(value: Any) -> np.ndarray:
    """A tensor may require grad, or be on a GPU."""
    return np.asarray(value.numpy(force=True) if hasattr(value, "requires_grad") else value)


def as_number(reward: Any) -> float:
    try:
        return float(
            reward if isinstance(reward, (float, int, np.floating)) else as_array(reward).item()
        )
    except (TypeError, ValueError):
        raise UsageError(
            f"The environment's reward must be one number, and it was {reward!r}."
        ) from None


def observation_flattener(space: Space, as_index: bool = False) -> Flattener:
    """As `gymnasium.spaces.flatten`, which would let a wrong shape or a wrong state through."""
    flatten = functools.partial(_index, space) if as_index else _flattener(space)
    vector = space.shape if isinstance(space, spaces.Box) and len(space.shape) == 1 else None

    def checked(observation: Any) -> np.ndarray:
        if type(observation) is np.ndarray and observation.shape == vector:  # by far the most usual
            return observation
        try:
            return flatten(observation)
        except (ValueError, TypeError, LookupError):
            is_array = isinstance(observation, np.ndarray) and observation.size > 4
            shown = (
                f"of shape {observation.shape}" if is_array else " ".join(repr(observation).split())
            )
            expected = " ".join(str(space).split())
            raise UsageError(
                f"The observation {shown[:200]} does not fit {expected[:200]}."
            ) from None

    return checked


def _flattener(space: Space) -> Flattener:
    if isinstance(space, spaces.Tuple | spaces.Dict):
        keys: Any = space.keys() if isinstance(space, spaces.Dict) else range(len(space))
        parts = {key: _flattener(space[key]) for key in keys}
        return lambda whole: np.concatenate([part(whole[key]) for key, part in parts.items()])
    if isinstance(space, spaces.Box | spaces.MultiBinary):
        return functools.partial(_numbers, space.shape)
    if isinstance(space, spaces.Discrete):
        return functools.partial(_one_hot, [(int(space.start), int(space.n))], int(space.n))
    if isinstance(space, spaces.MultiDiscrete):
        ranges = list(zip(space.start.ravel().tolist(), space.nvec.ravel().tolist(), strict=True))
        return functools.partial(_one_hot, ranges, int(space.nvec.sum()))
    return lambda observation: np.asarray(spaces.flatten(space, observation))


def _numbers(shape: tuple[int, ...], observation: Any) -> np.ndarray:
    array = as_array(observation)
    if array.shape != shape and array.squeeze().shape != tuple(size for size in shape if size != 1):
        raise ValueError
    return array.ravel()


def _index(space: Any, observation: Any) -> np.ndarray:
    states = range(space.start, space.start + space.n)
    return np.array([states.index(as_array(observation).item())], np.float32)


def _one_hot(ranges: list[tuple[int, int]], size: int, observation: Any) -> np.ndarray:
    flat, at = np.zeros(size, np.float32), 0
    for value, (start, count) in zip(as_array(observation).ravel().tolist(), ranges, strict=True):
        flat[at + range(start, start + count).index(value)] = 1
        at += count
    return flat
