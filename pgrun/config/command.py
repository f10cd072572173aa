"""What a training command asks for, as Python values. Both front ends make one of these."""

import dataclasses
import functools
import itertools
import math
import os
import re
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

from hydra.core.override_parser.overrides_parser import OverridesParser
from hydra.core.override_parser.types import Quote, QuotedString
from hydra.errors import OverrideParseException

from pgrun.config.hydra_internals import without_quotes
from pgrun.config.schema import MAX_RUNS, missing_key
from pgrun.config.trees import Tree, assigned
from pgrun.messages import UsageError
from pgrun.text import typed_path

# Text that needs no quotes, which would otherwise end up in the names of a sweep's folders.
_BARE = re.compile(r"(?!(null|true|false|inf|nan)\Z)[a-z_][\w./-]*", re.ASCII | re.IGNORECASE)
_MOST_TASKS = 1000
_parser = functools.cache(OverridesParser.create)


@dataclasses.dataclass(frozen=True)
class Override:
    """One `key=value`. Text in the value may hold `${…}`, so other text must be `escaped`."""

    key: str
    value: Any
    typed: str  # the value as it would be typed, for names and records
    prefix: str = ""  # as in Hydra: + and ++ may add the key, and ~ deletes it

    @classmethod
    def of(cls, key: str, value: Any, prefix: str = "") -> "Override":
        return cls(key, value, _as_typed(value), prefix)

    @property
    def text(self) -> str:
        is_bare = self.prefix == "~" and not self.typed
        return self.prefix + self.key if is_bare else f"{self.prefix}{self.key}={self.typed}"

    @property
    def is_hydras(self) -> bool:
        return self.key.startswith(("hydra.", "hydra/"))


@dataclasses.dataclass(frozen=True)
class Axis(Override):
    """A swept key. It has no `choices` if its `value` is a glob, or an interval for a tuner."""

    choices: Sequence[Override] = ()


@dataclasses.dataclass(frozen=True)
class Command:
    overrides: Sequence[Override] = ()  # in order, so that a later one wins
    is_sweep: bool = False
    config_dir: str | None = None
    config_name: str = "config"
    verb: Sequence[str] = ()  # `tune` and its own options

    def options(self, spell: Callable[[Path], str]) -> list[str]:
        """All but the overrides, as the command line takes them."""
        options = [*self.verb] or (["-m"] if self.is_sweep else [])
        if self.config_dir:
            options += ["--config-dir", spell(typed_path(self.config_dir))]
        return (
            options
            if self.config_name == "config"
            else [*options, "--config-name", self.config_name]
        )


def parse_override(argument: str) -> Override:
    """From Hydra's syntax."""
    left, equals, typed = argument.partition("=")
    key = left.lstrip("+~")
    prefix = left.removesuffix(key)
    if equals and _is_path(key, typed):
        return Override.of(key, typed, prefix)
    try:
        parsed = _parser().parse_overrides([argument])[0]
    except OverrideParseException:
        raise UsageError(
            f"Cannot read {argument}. Settings are typed as key=value; put quotes around a "
            "value with unusual characters, as in \"key='a b'\". See pgrun --help."
        ) from None
    if not parsed.is_sweep_override():
        return Override(key, parsed.value(), typed, prefix)
    if not (parsed.is_range_sweep() or hasattr(parsed.value(), "list")):
        return Axis(key, parsed.value(), typed, prefix)
    elements = itertools.islice(parsed.sweep_iterator(), MAX_RUNS + 1)
    choices = [Override(key, *without_quotes(element), prefix) for element in elements]
    return Axis(key, None, typed, prefix, choices)


def _is_path(key: str, typed: str) -> bool:
    """Hydra's grammar rejects much that a path may hold: `=`, brackets, Chinese text."""
    if typed == "null" or typed.startswith(("'", '"')):
        return False
    if key == "init.from":  # a comma may make a sweep, or be in the name of a sweep's folder
        return "," not in typed or os.path.isdir(typed_path(typed))
    return key in ("output_dir", "hydra.run.dir", "hydra.sweep.dir")


def _as_typed(value: Any) -> str:
    if isinstance(value, list):
        return f"[{','.join(map(_as_typed, value))}]"
    if isinstance(value, dict):
        return "{" + ",".join(f"{name}:{_as_typed(item)}" for name, item in value.items()) + "}"
    if isinstance(value, str) and not _BARE.fullmatch(value):
        return QuotedString(value, Quote.single).with_quotes()
    return "null" if value is None else str(value)


def applied(tree: Tree, overrides: Sequence[Override]) -> Tree:
    for override in overrides:
        try:
            is_open = override.key.partition(".")[0] == "schedule"  # to an environment's own names
            tree = assigned(tree, override.key, override.value, override.prefix or "+" * is_open)
        except LookupError:
            raise missing_key(override.key) from None
    return tree


def changes_listed(arguments: Sequence[str]) -> list[dict[str, Any]]:
    """For `eval`: each combination of the typed values, by dotted key."""
    values = {}
    for override in map(parse_override, arguments):
        choices = override.choices if isinstance(override, Axis) else [override]
        if override.prefix == "~" or not choices:
            raise UsageError(f"eval cannot take {override.text}. Give it a value, or several.")
        values[override.key] = [choice.value for choice in choices]
    if math.prod(map(len, values.values())) > _MOST_TASKS:
        raise UsageError(f"eval takes up to {_MOST_TASKS} combinations of environment settings.")
    return [dict(zip(values, each, strict=True)) for each in itertools.product(*values.values())]
