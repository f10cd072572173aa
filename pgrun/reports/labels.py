"""Short names for settings and tasks, which still tell them apart."""

import math
import os
import re
from collections.abc import Collection, Sequence
from typing import Any

import gymnasium as gym

from pgrun.config.schema import UNUSED
from pgrun.config.trees import Values, flat_items
from pgrun.envs.catalogue import GYMNASIUM_EPISODE_LIMIT
from pgrun.plugins.digests import DATA
from pgrun.text import spelled

LIMIT = "env.max_episode_steps"
_LONGEST = 32
_LONGEST_KEPT_WHOLE = 20


def distinct_values(key: str, configurations: Sequence[Values]) -> list[Any]:
    """In order, among the configurations on which it has an effect."""
    present = {
        repr(value): value for own in configurations if (value := own.get(key)) is not UNUSED
    }
    return sorted(present.values(), key=in_any_order)


def varied_keys(configurations: Sequence[Values]) -> list[str]:
    """But for those that only follow from another, as a network's layers do from its name."""

    def kinds(*keys: str) -> int:
        return len({repr([values.get(key) for key in keys]) for values in configurations})

    def is_implied(key: str) -> bool:
        named_by = "net" if key in ("net.hidden", "net.activation") else key.removeprefix(DATA)
        return named_by != key and kinds(named_by, key) == kinds(named_by)

    keys = dict.fromkeys(key for values in configurations for key in values)
    return [k for k in keys if len(distinct_values(k, configurations)) > 1 and not is_implied(k)]


def in_any_order(value: Any) -> tuple[bool, Any]:
    """A sort key for a setting whose values may be of mixed types: numbers first, by size."""
    is_number = type(value) in (int, float) and not math.isnan(value)
    return (False, value) if is_number else (True, repr(value))


class Labels:
    """For the settings of one environment's configurations, among which the keys `varied` differ."""

    def __init__(self, configurations: Sequence[Values], varied: Sequence[str] = ()) -> None:
        self._configurations, self.varied = configurations, varied
        self._values: dict[str, dict[str, str]] = {}
        keys = list(dict.fromkeys(key for values in configurations for key in values))
        names = [re.sub(r"^env\.(kwargs\.|(?=wrappers$))", "", key) for key in keys]
        names = [n if names.count(n) == 1 else key for key, n in zip(keys, names, strict=True)]
        self.keys = dict(zip(keys, clipped(names), strict=True))

    def value(self, key: str, value: Any) -> str:
        if key not in self._values:
            ordered = distinct_values(key, self._configurations)
            self._values[key] = dict(zip(map(repr, ordered), short_values(ordered), strict=True))
        return self._values[key].get(repr(value)) or spelled(value)

    def pairs(self, values: Values) -> str:
        return " ".join(
            f"{self.keys.get(key, key)}={self.value(key, v)}" for key, v in values.items()
        )

    def task(self, shared: Values, telling: Collection[str] = ()) -> str:
        """The environment and all that was changed in it. Keys in `telling` show even unchanged."""
        name, limit = shared["env.id"], shared.get(LIMIT)
        if limit and (LIMIT in telling or limit != _registered_limit(name)):
            name += f" ({limit:,}-step limit)"
        changes = {
            key: value
            for key, value in shared.items()
            if key.startswith("env.kwargs")
            or (key == "env.wrappers" and value)
            or (key in telling and key not in (LIMIT, "env.id"))
        }
        return f"{name} {self.pairs(changes)}".strip()


def _registered_limit(env_id: str) -> int | None:
    """None for the user's own environment, since a report imports none of their code."""
    spec = gym.registry.get(env_id)
    return (spec.max_episode_steps or GYMNASIUM_EPISODE_LIMIT) if spec else None


def in_full(value: Any) -> str:
    if _is_wrappers(value):
        return "+".join(_call(w["_target_"], dict(flat_items(w["kwargs"]))) for w in value)
    return spelled(value)


def short_values(values: Sequence[Any]) -> list[str]:
    """A label for each of one setting's distinct values: the briefest form that tells them apart."""
    wrappers = [wrapper for value in values if _is_wrappers(value) for wrapper in value]

    def brief_call(wrapper: dict[str, Any]) -> str:
        """With only the arguments that vary between uses of its class."""
        uses = [
            dict(flat_items(w["kwargs"])) for w in wrappers if w["_target_"] == wrapper["_target_"]
        ]
        varied = varied_keys(uses)
        arguments = {key: v for key, v in flat_items(wrapper["kwargs"]) if key in varied}
        return _call(re.split("[.:]", wrapper["_target_"])[-1], arguments)

    def brief(value: Any) -> str:
        if _is_wrappers(value):
            return "+".join(map(brief_call, value))
        return _last_part(value) if isinstance(value, str) else spelled(value)

    for form in (brief, in_full, repr):
        if len(set(labels := [form(value) for value in values])) == len(values):
            break
    return clipped(labels)


def _is_wrappers(value: Any) -> bool:
    return (
        isinstance(value, list)
        and bool(value)
        and all(isinstance(w, dict) and w.keys() == {"_target_", "kwargs"} for w in value)
    )


def _call(name: str, arguments: Values) -> str:
    listed = ",".join(f"{key}={spelled(value)}" for key, value in arguments.items())
    return f"{name}({listed})" if listed else name


def _last_part(text: str) -> str:
    """Of a long path or dotted name."""
    if len(text) <= _LONGEST_KEPT_WHOLE:
        return text
    is_name = re.fullmatch(r"\w+([.:]\w+)*[.:][A-Z]\w*|\w+([.:]\w+){2,}", text)
    return re.split("[.:]" if is_name else r"[/\\]", text.rstrip("/\\"))[-1]


def clipped(texts: Sequence[str]) -> list[str]:
    """Distinct texts, each on one short line and still distinct."""
    texts = [text if text.isprintable() else repr(text) for text in texts]
    long = [text for text in texts if len(text) > _LONGEST]
    half = _LONGEST // 2
    shared = len(os.path.commonprefix(long))  # noqa: RUF071 (text, not paths)

    def ends(text: str) -> str:
        return f"{text[: half - 1]}…{text[-half:]}"

    def where_they_part(text: str) -> str:
        rest = text[max(shared - 6, 0) :]
        return f"…{rest[: _LONGEST - 2]}…" if len(rest) > _LONGEST - 2 else f"…{rest}"

    def numbered(text: str) -> str:
        return f"{text[: _LONGEST - 6]}… #{long.index(text) + 1}"

    for cut in (ends, where_they_part, numbered):
        if len(set(short := [cut(t) if len(t) > _LONGEST else t for t in texts])) == len(texts):
            break
    return short
