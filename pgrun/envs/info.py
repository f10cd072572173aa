"""The user's own metrics: numbers from the `info` of an episode's last step."""

import math
from collections.abc import Mapping
from typing import Any

from pgrun.config.schema import SUCCESS
from pgrun.envs.observations import as_array
from pgrun.errors import UsageError
from pgrun.system.notices import notify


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
