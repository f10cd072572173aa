"""Settings as YAML, which keeps what JSON loses: keys that are not text, infinities and bytes."""

import functools
import re
from collections.abc import Iterator
from typing import Any

import msgspec
import yaml

from pgrun.config.schema import Settings, defining_values, to_dict

# YAML is slow, and runs mostly differ only in their seed, so the rest is written and read once.
_SEED_LINE = re.compile(rb"(?:#[\w ,]*\n)?seed: (0|[1-9]\d*)\n")
_bodies: dict[str, str] = {}
_MOST_BODIES = 4096


def to_yaml(settings: Settings) -> str:
    unseeded = repr(msgspec.structs.replace(settings, seed=0))
    if (body := _bodies.get(unseeded)) is None:
        if len(_bodies) >= _MOST_BODIES:
            _bodies.clear()
        tree = {key: value for key, value in to_dict(settings).items() if key != "seed"}
        body = _bodies[unseeded] = yaml.dump(
            tree, Dumper=yaml.CSafeDumper, sort_keys=False, allow_unicode=True
        )
    return f"seed: {settings.seed}\n{body}"


def from_yaml(text: str | bytes) -> dict[str, Any]:
    """Raises ValueError if `text` is not a YAML mapping. Do not edit what lies inside the result."""
    content = text.encode() if isinstance(text, str) else text
    if seeded := _SEED_LINE.match(content):
        tree = _parsed(content[: seeded.start(1)] + b"-1" + content[seeded.end(1) :])
        if tree["seed"] == -1:  # unless a later line gives another
            return tree | {"seed": int(seeded[1])}
    return dict(_parsed(content))


@functools.lru_cache(_MOST_BODIES)
def _parsed(text: bytes) -> dict[str, Any]:
    try:
        tree = yaml.load(text, yaml.CSafeLoader)
    except yaml.YAMLError as error:
        raise ValueError(" ".join(str(error).split())) from None
    if not isinstance(tree, dict):
        raise ValueError("it holds no settings")
    return tree


def differing_keys(first: Settings, second: Settings) -> list[str]:
    """Compared as text, since to `==` a NaN differs from itself, and 1 is the same as true."""
    ours, theirs = (
        {key: repr(value) for key, value in defining_values(settings).items()}
        for settings in (first, second)
    )
    return sorted({key for key, _ in ours.items() ^ theirs.items()})


def all_kwargs(settings: Settings) -> Iterator[dict[str, Any]]:
    yield settings.env.kwargs
    for part in (*settings.plugins, *settings.env.wrappers):
        yield part.kwargs
