"""One open Gymnasium environment: seeding it, and reading its masks, score and state."""

import inspect
import math
from collections.abc import Iterator, Mapping
from typing import Any

import gymnasium as gym
import numpy as np

from pgrun.config.schema import SUCCESS, Settings
from pgrun.envs.actions import MASK_KEY, UNUSED_MASK, flat_mask, mask_in, mask_names
from pgrun.envs.builtin import ADDED_BY_MAKE
from pgrun.envs.catalogue import EnvFacts, saves_state
from pgrun.envs.dynamics import DynamicsEnv
from pgrun.envs.making import OLD_GYM, Env, layers, make_env
from pgrun.envs.observations import as_array, as_number
from pgrun.messages import UsageError, notify
from pgrun.plugins.generators import drew_since_seeding, seed_globals
from pgrun.plugins.packing import UnsavableError, pack, unpack

_CLASSES = "classes"  # beside the depths, in a saved state


class _Tally:
    """Stands in for one layer's `step`, and adds up its rewards. None if they are not numbers."""

    def __init__(self, layer: Env) -> None:
        self._step = layer.step
        self.total: Any = 0.0
        vars(layer)["step"] = self  # a further wrapper would hide the layer's attributes

    def __call__(self, *action: Any, **options: Any) -> Any:
        result = self._step(*action, **options)
        try:
            self.total += result[1] if type(result[1]) is float else as_number(result[1])
        except (UsageError, TypeError):  # a game with several rewards has no return of its own
            self.total = None
        return result


def of_wrappers(packed: np.ndarray | None) -> np.ndarray | None:
    """A saved state without the environment's own, which belongs to the task that it was saved on."""
    return None if packed is None else pack({k: v for k, v in unpack(packed).items() if k != 0})


class Instance:
    """`saved` is an earlier `state()`, and `make` holds further arguments for the environment."""

    def __init__(
        self, settings: Settings, facts: EnvFacts, saved: np.ndarray | None = None, **make: Any
    ) -> None:
        self.env, self._facts = make_env(settings.env, settings.seed, **make), facts
        self._layers, core = list(layers(self.env)), self.env.unwrapped
        self.read_info = InfoReader()
        # Compiled dynamics log their state at the episode's end, and must do the same as Python.
        self.watches_success = SUCCESS in facts.info_keys and type(core) is not DynamicsEnv
        # The return is that beneath every wrapper, unless the user has marked another place.
        marks = [
            one for one in self._layers if isinstance(one, gym.wrappers.RecordEpisodeStatistics)
        ]
        is_wrapped = {*map(type, self._layers[:-1])} - ADDED_BY_MAKE
        self._tally = _Tally([*marks, core][0]) if is_wrapped else None
        self._mask_key, name = mask_names(settings.env.action_mask)
        method = self.env.get_wrapper_attr(name) if self.env.has_wrapper_attr(name) else None
        self._masks: Any = method if callable(method) else None
        self._looked_for_mask = facts.has_mask or not facts.actions.logits
        # Users' code also draws from its spaces, or from an `np_random` that its reset never seeds.
        generators = [] if facts.is_gymnasium_only else [*_generators(core)]
        every = (getattr(generator, "bit_generator", None) for generator in generators)
        self._bits = [bits for bits in every if isinstance(bits, np.random.PCG64)]
        self._first_key: int | None = None
        if saved is not None:
            self._load(unpack(saved))

    def _seed_the_rest(self, key: int) -> None:
        """All the generators that a reset's seed does not reach."""
        seed_globals(key)
        for stream, bits in enumerate(self._bits):
            bits.state = _pcg_state(key, stream)

    def _drew_from_the_rest(self, key: int) -> bool:
        moved = (bits.state != _pcg_state(key, at) for at, bits in enumerate(self._bits))
        return drew_since_seeding(key) or any(moved)

    def reset(self, key: int, follows: bool = False) -> tuple[Any, Any]:
        """`follows` says that this episode only ever comes after the last.

        Seeding the rest is slow, so it is then left out, unless the first in the series drew from them.
        """
        if not follows:
            self._first_key, self._seeds_the_rest = key, not self._facts.is_gymnasium_only
        elif self._first_key is not None:
            self._seeds_the_rest = self._drew_from_the_rest(self._first_key)
            self._first_key = None
        if self._seeds_the_rest:
            self._seed_the_rest(key)
        try:
            # 31 bits, since many environments hand their seed on to libraries that take no more.
            result = self.env.reset(seed=key >> 33)
        except TypeError:
            if not all(map(_takes_seed, self._layers)):
                raise UsageError(f"The environment is written for the old gym: {OLD_GYM}") from None
            raise
        if not (
            isinstance(result, (tuple, list))
            and len(result) == 2
            and (result[1] is None or isinstance(result[1], dict))
        ):
            raise UsageError(f"The environment's reset returned no info: {OLD_GYM}")
        if not self._looked_for_mask and (self._masks or mask_in(MASK_KEY, *result) is not None):
            notify(UNUSED_MASK)
        self._looked_for_mask = True
        if self._tally:
            self._tally.total = 0.0
        return result

    def mask(self, observation: Any, info: Any) -> np.ndarray:
        mask = mask_in(self._mask_key, info, observation)
        if mask is None and not self._masks:
            raise UsageError(
                f"The environment has no {self._mask_key} in its info or observation, and no method "
                "for it. Name the key or method that holds the mask, with env.action_mask=NAME."
            )
        flags = flat_mask(self._facts.action_space, self._masks() if mask is None else mask)
        self._facts.actions.check_mask(flags)
        return flags

    def episode_return(self, rewards: list[float]) -> float:
        return self._tally.total if self._tally and self._tally.total is not None else sum(rewards)

    def _saving_layers(self) -> dict[int, Any]:
        """By depth above the environment itself, which is 0."""
        return {at: layer for at, layer in enumerate(reversed(self._layers)) if saves_state(layer)}

    def state(self) -> np.ndarray | None:
        if not (saving := self._saving_layers()):
            return None
        try:
            states = {depth: layer.state_dict() for depth, layer in saving.items()}
            return pack(
                states
                | {_CLASSES: {depth: type(layer).__name__ for depth, layer in saving.items()}}
            )
        except UnsavableError as error:
            raise UsageError(
                f"The environment's state_dict holds {error}, which a checkpoint cannot store. "
                "Use numbers, text, arrays, tensors, lists and dicts."
            ) from None

    def _load(self, saved: dict[Any, Any]) -> None:
        """Each state goes to the next layer of its class, since wrappers may have come or gone."""
        waiting = self._saving_layers()
        for depth in sorted(saved.keys() - {_CLASSES}):
            # Format 2 saved only the depth.
            name = saved.get(_CLASSES, {}).get(depth, type(waiting.get(depth)).__name__)
            if places := [at for at, layer in waiting.items() if type(layer).__name__ == name]:
                waiting.pop(places[0]).load_state_dict(saved[depth])
            else:
                notify(
                    "The policy was trained with a stateful wrapper or class that is now missing."
                )

    def close(self) -> None:
        self.env.close()


def _pcg_state(key: int, stream: int) -> Any:
    state = {"state": key << 64 | key, "inc": (key << 32 | stream) * 2**31 + 1}
    return {"bit_generator": "PCG64", "has_uint32": 0, "uinteger": 0, "state": state}


def _takes_seed(layer: Env) -> bool:
    arguments = inspect.getfullargspec(layer.reset)
    return bool(arguments.varkw) or {"seed", "options"} <= {*arguments.args, *arguments.kwonlyargs}


def _generators(core: Env) -> Iterator[Any]:
    yield core.np_random
    unvisited = [getattr(core, name, None) for name in ("action_space", "observation_space")]
    for space in unvisited:
        if isinstance(space, gym.spaces.Dict | gym.spaces.Tuple):
            unvisited += space.values() if isinstance(space, gym.spaces.Dict) else space.spaces
        elif isinstance(space, gym.Space):
            yield space.np_random


class InfoReader:
    def __init__(self) -> None:
        self._mentioned = {SUCCESS}

    def number(self, info: Mapping[str, Any], key: str) -> float:
        """NaN where an episode has none."""
        if isinstance(value := info.get(key), (float, int)):  # by far the most usual
            return float(value)
        if value is None and key == SUCCESS:
            return math.nan
        if (value := _look_up(info, key)) is None:
            if key not in self._mentioned:
                self._mentioned.add(key)
                notify(
                    f"An episode ended with no {key} in its info, so its cell in info/{key} is empty. "
                    f"That info has: {', '.join(map(str, info)) or 'nothing'}."
                )
            return math.nan
        if (
            isinstance(value, Mapping)
            or (array := as_array(value)).size != 1
            or array.dtype.kind not in "biuf"
        ):
            if key == SUCCESS:  # nobody asked for it
                return math.nan
            shown = " ".join(repr(value).split())[:80]
            raise UsageError(f"env.log_info takes single numbers, and {key} was {shown}.")
        return float(array.item())


def _look_up(info: Any, key: str) -> Any:
    """A dotted key also reaches into nested dicts."""
    if not isinstance(info, Mapping):
        return None
    outer, dot, inner = key.partition(".")
    return _look_up(info.get(outer), inner) if dot and key not in info else info.get(key)
