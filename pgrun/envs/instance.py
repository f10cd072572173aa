"""One open Gymnasium environment: seeding it, and reading its masks, score and state."""

import inspect
import math
from collections.abc import Iterator, Mapping
from typing import Any

import gymnasium as gym
import numpy as np

from pgrun.config.schema import SUCCESS, Settings
from pgrun.envs.actions import MASK_METHOD, UNUSED_MASK, flat_mask, mask_in
from pgrun.envs.catalogue import EnvFacts, is_known_stateless
from pgrun.envs.making import Env, layers, make_env
from pgrun.envs.observations import as_array, as_number
from pgrun.messages import UsageError, notify
from pgrun.plugins.generators import seed_globals
from pgrun.plugins.packing import UnsavableError, pack, unpack

OLD_GYM = (
    "reset(seed=None, options=None) must return (observation, info), "
    "and step must return (observation, reward, terminated, truncated, info)."
)
_CLASSES = "classes"  # beside the depths, in a saved state


class _Score(gym.Wrapper[Any, Any, Any, Any]):
    """Adds up rewards as RecordEpisodeStatistics does, but leaves `info` alone."""

    def reset(self, **options: Any) -> Any:
        self.episode_returns = 0.0
        return self.env.reset(**options)

    def step(self, action: Any) -> Any:
        result = self.env.step(action)
        try:
            self.episode_returns += as_number(result[1])
        except UsageError:  # a game with several rewards has no return of its own
            self.is_scalar = False
        return result


class Instance:
    """`wrappers_state` is a saved `state()`, from which only the wrappers load theirs.

    `make` holds further arguments for the environment.
    """

    def __init__(
        self,
        settings: Settings,
        facts: EnvFacts,
        wrappers_state: np.ndarray | None = None,
        **make: Any,
    ) -> None:
        self.env, self._facts = make_env(settings.env, settings.seed, **make), facts
        self._layers = list(layers(self.env))
        self._score, self.read_info = self._find_score(), InfoReader(facts.info_keys)
        method = (
            self.env.get_wrapper_attr(MASK_METHOD)
            if self.env.has_wrapper_attr(MASK_METHOD)
            else None
        )
        self._masks = method if callable(method) else None
        self._looked_for_mask = facts.has_mask or not facts.actions.logits
        # Users' code also draws from its spaces, or from an `np_random` that its reset never seeds.
        core = self.env.unwrapped
        generators = [] if facts.is_gymnasium_only else [*_generators(core)]
        self._bits = [g.bit_generator for g in generators if isinstance(g, np.random.Generator)]
        if wrappers_state is not None:
            self._load_wrappers(unpack(wrappers_state))

    def _find_score(self) -> Any:
        """The wrapper that knows the game's own return, if others may change the rewards."""
        for layer in self._layers:
            if isinstance(layer, gym.wrappers.RecordEpisodeStatistics):
                return layer
        for layer in reversed(self._layers):
            if isinstance(layer, gym.RewardWrapper | gym.wrappers.NormalizeReward):
                layer.env = _Score(layer.env)
                return layer.env
        return None

    def reset(self, key: int) -> tuple[Any, Any]:
        if not self._facts.is_gymnasium_only:
            seed_globals(key)
        for stream, bits in enumerate(self._bits):
            if isinstance(bits, np.random.PCG64):
                bits.state = {
                    "bit_generator": "PCG64", "has_uint32": 0, "uinteger": 0,
                    "state": {"state": key << 64 | key, "inc": (key << 32 | stream) * 2**31 + 1},
                }  # fmt: skip
        try:
            # 31 bits, since many environments hand their seed on to libraries that take no more.
            result = self.env.reset(seed=key >> 33)
        except TypeError:
            if not all(map(_takes_seed, self._layers)):
                raise UsageError(f"The environment is written for the old gym: {OLD_GYM}") from None
            raise
        if not (
            isinstance(result, tuple | list)
            and len(result) == 2
            and isinstance(result[1], dict | None)
        ):
            raise UsageError(f"The environment's reset returned no info: {OLD_GYM}")
        if not self._looked_for_mask and (self._masks or mask_in(*result) is not None):
            notify(UNUSED_MASK)
        self._looked_for_mask = True
        return result

    def mask(self, observation: Any, info: Any) -> np.ndarray:
        mask = mask_in(info, observation)
        if mask is None and not self._masks:
            raise UsageError(
                "env.action_mask=true, but the environment has no action_mask in its info or "
                "observation, and no action_masks() method."
            )
        flags = flat_mask(self._facts.action_space, self._masks() if mask is None else mask)  # type: ignore[misc]
        self._facts.actions.check_mask(flags)
        return flags

    def episode_return(self, rewards: list[float]) -> float:
        has_score = self._score and getattr(self._score, "is_scalar", True)
        return as_number(self._score.episode_returns) if has_score else sum(rewards)

    def _saving_layers(self) -> dict[int, Any]:
        """By depth above the environment itself, which is 0."""
        methods = ("state_dict", "load_state_dict")
        return {
            depth: layer
            for depth, layer in enumerate(reversed(self._layers))
            if all(hasattr(type(layer), method) for method in methods)
        }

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

    def resume(self, packed: np.ndarray | None) -> None:
        """Load the saved state, and name the layers that may have had some more."""
        restored = unpack(packed) if packed is not None else {}
        for depth, layer in self._saving_layers().items():
            if depth in restored:
                layer.load_state_dict(restored[depth])
        afresh = [
            type(layer).__name__
            for depth, layer in enumerate(reversed(self._layers))
            if depth not in restored and not is_known_stateless(layer)
        ]
        if afresh:
            notify(
                f"{', '.join(afresh)} is created anew, so any state that it keeps between episodes is "
                "lost. To have it saved, give it state_dict and load_state_dict."
            )

    def _load_wrappers(self, saved: dict[Any, Any]) -> None:
        """Each state goes to the next wrapper of its class, since others may have come or gone."""
        waiting = {depth: layer for depth, layer in self._saving_layers().items() if depth}
        for depth in sorted(saved.keys() - {0, _CLASSES}):
            # Format 2 saved only the depth.
            name = (
                saved[_CLASSES][depth] if _CLASSES in saved else type(waiting.get(depth)).__name__
            )
            if places := [at for at, layer in waiting.items() if type(layer).__name__ == name]:
                waiting.pop(places[0]).load_state_dict(saved[depth])
            else:
                notify(
                    "The policy was trained with a stateful wrapper that this environment lacks."
                )

    def close(self) -> None:
        self.env.close()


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
    """Gives a number for each of `keys`, or NaN where an episode has none."""

    def __init__(self, keys: tuple[str, ...]) -> None:
        self._keys, self._mentioned = keys, {SUCCESS}

    def __call__(self, info: Any) -> list[float]:
        return [self._number(info or {}, key) for key in self._keys]

    def _number(self, info: Mapping[str, Any], key: str) -> float:
        if isinstance(value := info.get(key), (float, int)):  # by far the most usual
            return float(value)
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
