"""An environment's spaces as plain data, so that a saved policy opens without the environment."""

import json
import math
from typing import Any, NamedTuple

import numpy as np
from gymnasium import spaces

from pgrun.config.schema import MAX_PARAMETERS
from pgrun.envs.actions import ActionAdapter, Actions
from pgrun.envs.observations import Space, leaves_of
from pgrun.messages import UsageError

_SCALE = ("centre", "scale")


class Spaces(NamedTuple):
    observation: Space
    action: Space


class _NotPlainError(Exception):
    pass


def spaces_text(observation: Space, action: Space, actions: Actions) -> str | None:
    """JSON. None for a kind of space, or of Dict key, that only the user's code could make again."""
    mapping = {name: actions.mapping[name].tolist() for name in _SCALE}
    try:
        return json.dumps({"observation": _plain(observation), "action": _plain(action)} | mapping)
    except _NotPlainError:
        return None


def keep_scale(actions: Actions, text: str | None) -> None:
    """Have a saved policy's outputs mean what they did in training. The bounds stay the present ones."""
    if saved := saved_spaces(text):
        plain, trained = json.loads(text or ""), ActionAdapter(saved.action).actions.mapping
        for name in _SCALE:  # format 3 had only the space
            actions.mapping[name] = plain.get(name, trained[name])


def saved_spaces(text: str | None) -> Spaces | None:
    """From a checkpoint's `spaces`, which an older one lacks."""
    if text is None:
        return None
    try:
        plain = json.loads(text)
        return Spaces(_space(plain["observation"]), _space(plain["action"]))
    except (ValueError, TypeError, LookupError, AssertionError) as error:
        raise UsageError(f"The checkpoint's spaces are damaged ({error}). Restore it.") from None


def check_spaces_fit(text: str | None, new: Spaces, owner: str) -> None:
    """Refuse spaces whose parts, order or sizes are not those that `owner`'s policy was trained on."""
    for kind, then, now in zip(Spaces._fields, saved_spaces(text) or new, new, strict=True):
        if (old_parts := _parts(then)) != (new_parts := _parts(now)):
            raise UsageError(
                f"The environment's {kind}s do not fit the policy of {owner}: it was trained with "
                f"{old_parts[:200]}, and these are {new_parts[:200]}."
            )


def _parts(space: Space) -> str:
    """Without bounds or dtypes, which a policy can do without."""
    described = []
    for path, leaf in leaves_of(space):
        own = (
            f"Box{list(leaf.shape)}"
            if isinstance(leaf, spaces.Box)
            else " ".join(str(leaf).split())
        )
        described.append(f"{'.'.join(map(str, path))}={own}" if path else own)
    return ", ".join(described)


def _plain(space: Space) -> dict[str, Any]:
    match space:
        case spaces.Dict():
            if not all(type(key) in (str, int) for key in space):
                raise _NotPlainError
            return {"kind": "Dict", "parts": [[key, _plain(part)] for key, part in space.items()]}
        case spaces.Tuple() | spaces.OneOf():
            kind = "Tuple" if isinstance(space, spaces.Tuple) else "OneOf"
            return {"kind": kind, "parts": [*map(_plain, space.spaces)]}
        case spaces.Text():
            lengths = [int(space.min_length), int(space.max_length)]
            return {"kind": "Text", "lengths": lengths, "characters": space.character_list}
        case spaces.Box():
            kind = "Box"
            # The flags, since an integer Box holds an infinite bound as its type's extreme.
            names = ("low", "high", "bounded_below", "bounded_above")
            arrays = {name: np.asarray(getattr(space, name)) for name in names}
        case spaces.Discrete():
            kind, arrays = "Discrete", {"n": np.array(space.n), "start": np.array(space.start)}
        case spaces.MultiDiscrete():
            kind, arrays = "MultiDiscrete", {"nvec": space.nvec, "start": space.start}
        case spaces.MultiBinary():
            return {"kind": "MultiBinary", "n": np.array(space.n).tolist()}
        case _:
            raise _NotPlainError
    values = {name: _without_repeats(array).tolist() for name, array in arrays.items()}
    return {"kind": kind, "shape": space.shape, "dtype": str(space.dtype), **values}


def _without_repeats(array: np.ndarray) -> np.ndarray:
    """The smallest array that broadcasts to this one. For an image's bound, that is one number."""
    for axis in range(array.ndim):
        if array.size and (array == (first := array.take([0], axis))).all():
            array = first
    return array


def _space(plain: dict[str, Any]) -> Space:
    if math.prod(shape := tuple(plain.get("shape", ()))) > MAX_PARAMETERS:
        raise ValueError(f"the shape {shape} is too large")

    def array(name: str, dtype: Any) -> np.ndarray:
        return np.broadcast_to(np.array(plain[name], dtype), shape).copy()

    match plain["kind"]:
        case "Dict":  # from pairs, which Gymnasium does not sort
            return spaces.Dict([(key, _space(part)) for key, part in plain["parts"]])
        case "Tuple":
            return spaces.Tuple(map(_space, plain["parts"]))
        case "OneOf":
            return spaces.OneOf(map(_space, plain["parts"]))
        case "Text":
            least, most = plain["lengths"]
            return spaces.Text(most, min_length=least, charset="".join(plain["characters"]))
        case "Box":
            kind = plain["dtype"]
            box = spaces.Box(array("low", kind), array("high", kind), shape, kind)
            box.bounded_below = array("bounded_below", bool)
            box.bounded_above = array("bounded_above", bool)
            return box
        case "Discrete":
            return spaces.Discrete(plain["n"], start=plain["start"], dtype=plain["dtype"])
        case "MultiDiscrete":
            kind = plain["dtype"]
            return spaces.MultiDiscrete(array("nvec", kind), kind, start=array("start", kind))
        case "MultiBinary":
            return spaces.MultiBinary(plain["n"])
    raise ValueError(f"there is no space {plain['kind']}")
