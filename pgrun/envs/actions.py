"""An action space reduced to what a policy needs: discrete parts and continuous dimensions.

A flat action lists its discrete parts first. A network's outputs are the logits of each of those,
then the means of the continuous dimensions, then their log standard deviations.
"""

import dataclasses
import math
from collections.abc import Callable, Iterator, Mapping
from functools import cached_property
from typing import Any

import numpy as np
from gymnasium import spaces

from pgrun.envs.observations import Space, as_array, leaves_of
from pgrun.messages import UsageError

# The environment gets clip(centre + scale * draw, low, high), rounded if `whole`. Discrete parts too.
MAPPING = np.dtype(
    [*((name, "f8") for name in ("centre", "scale", "low", "high")), ("whole", "?")], align=True
)


@dataclasses.dataclass(frozen=True, eq=False)
class Actions:
    options: np.ndarray  # how many options each discrete part has
    mapping: np.ndarray  # [size] of MAPPING

    @cached_property
    def size(self) -> int:
        return len(self.mapping)

    @cached_property
    def logits(self) -> int:
        return int(self.options.sum())

    @cached_property
    def continuous(self) -> int:
        """How many dimensions."""
        return self.size - len(self.options)

    @cached_property
    def outputs(self) -> int:
        """Those that depend on the observation: the logits and the means."""
        return self.logits + self.continuous

    @cached_property
    def first_logits(self) -> np.ndarray:
        """Where each discrete part starts among the logits."""
        return self.options.cumsum() - self.options

    def scale_limits(self) -> tuple[np.ndarray, np.ndarray]:
        """The least and the most for a learned scale, as a share of each dimension's half-range."""
        own = self.mapping[len(self.options) :]
        is_bounded = own["high"] - own["low"] < _ABSURD_RANGE
        return np.where(is_bounded, 1 / own["scale"].clip(1), 0), np.where(is_bounded, 1, np.inf)

    def bounds_of_draws(self) -> tuple[np.ndarray, np.ndarray]:
        """For each dimension, the draws beyond which an action is clipped."""
        own = self.mapping[len(self.options) :]
        return (own["low"] - own["centre"]) / own["scale"], (own["high"] - own["centre"]) / own[
            "scale"
        ]

    def measure_from_zero(self) -> np.ndarray:
        """Move each centre to the allowed value nearest to 0. Gives the draws of the ranges' middles."""
        own = self.mapping[len(self.options) :]
        is_bounded, middles = np.isfinite(self.scale_limits()[1]), own["centre"].copy()
        own["centre"] = np.clip(0, own["low"], own["high"])
        own["scale"] = np.where(is_bounded & (own["scale"] > 0), own["scale"], 1)
        return np.where(is_bounded, (middles - own["centre"]) / own["scale"], 0)

    def check_mask(self, mask: np.ndarray) -> None:
        """Of one step, or of many."""
        if mask.shape[-1] != self.logits:
            raise UsageError(
                f"The action mask has {len(mask)} flags, but the action space has {self.logits} options."
            )
        if 0 in np.logical_or.reduceat(mask, self.first_logits, -1).tobytes():
            raise UsageError("The action mask allows no action, in an episode that has not ended.")


# Environments often write "no bound" as the largest float32.
_UNBOUNDED = 1e30
# Where the scale is learned, bounds this far apart are taken for none too.
_ABSURD_RANGE = 1e9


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


MASK_KEY = "action_mask"
UNUSED_MASK = "The environment offers an action mask that is not in use. Add env.action_mask=true."


def mask_names(setting: bool | str) -> tuple[str, str]:
    """The key, and the method, that `env.action_mask` stands for."""
    return (setting, setting) if isinstance(setting, str) else (MASK_KEY, "action_masks")


def mask_in(key: str, *holders: Any) -> Any:
    """From the first of these infos or observations that has one, else None."""
    for holder in holders:
        if isinstance(holder, Mapping) and key in holder:
            return holder[key]
    return None


def flat_mask(space: Space, mask: Any) -> np.ndarray:
    """A mask has the space's own structure, as for `Space.sample`, or lists every flag in order."""
    if mask is None or isinstance(space, spaces.Box):
        return np.ones(ActionAdapter(space).actions.logits, bool)
    if isinstance(space, spaces.Dict) and isinstance(mask, Mapping):
        if unknown := mask.keys() - space.keys():
            raise UsageError(
                f"The action mask has a part {unknown.pop()!r}, but the action space has only "
                f"{', '.join(map(repr, space))}."
            )
        return np.concatenate([flat_mask(part, mask.get(key)) for key, part in space.items()])
    if (
        isinstance(space, spaces.Dict)
        and sum(not isinstance(p, spaces.Box) for p in space.values()) > 1
    ):
        raise UsageError(
            "Gymnasium may reorder a Dict action space's keys, so give its mask as a dict, "
            f"by {', '.join(map(repr, space))}."
        )
    parts = list(mask.values()) if isinstance(mask, Mapping) else mask
    if not isinstance(parts, tuple | list) or all(map(np.isscalar, parts)):
        return as_array(parts).ravel() != 0
    if isinstance(space, spaces.Tuple | spaces.Dict) and len(parts) == len(space):
        subspaces = space.values() if isinstance(space, spaces.Dict) else space.spaces
        return np.concatenate([*map(flat_mask, subspaces, parts)])
    if isinstance(space, spaces.MultiDiscrete) and space.shape == (len(parts),):
        return np.concatenate([flat_mask(space[index], part) for index, part in enumerate(parts)])
    return np.concatenate([flat_mask(Space(), part) for part in parts if part is not None])
