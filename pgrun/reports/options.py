"""A report's options, checked. They come as text from the command line, or as Python values."""

import dataclasses
import math
import numbers
import os
from collections.abc import Collection, Mapping, Sequence
from typing import Any

from pgrun.caller import option
from pgrun.config.schema import BUDGETS
from pgrun.errors import UsageError, suggest
from pgrun.reports.history import RETURN
from pgrun.reports.statistics import STATISTICS
from pgrun.text import for_shell, spelled_exactly

Condition = tuple[str, Any]  # a setting's key, and the value or values that it must have


@dataclasses.dataclass(frozen=True)
class Options:
    """docs/reports.md explains each."""

    x: str | None = None
    at: int | None = None
    window: int | None = None
    statistic: str = "iqm"
    best_over: str | None = None
    where: Sequence[Condition] = ()
    metric: Sequence[str] = (RETURN,)
    split: str | None = None
    line: Sequence[tuple[str, float]] = ()
    label: Sequence[tuple[Condition, str]] = ()
    colour: Sequence[str] = ()
    title: str | None = None
    xlabel: str | None = None
    ylabel: str | None = None
    ylim: tuple[float, float] | None = None
    no_bands: bool = False
    output: str | None = None


def checked_options(given: Mapping[str, Any]) -> Options:
    for name in given.keys() - _CHECKS.keys():
        raise UsageError(f"A report has no option {name}. {suggest(name, _CHECKS)}")
    values = {}
    for name, value in given.items():
        try:
            if value is not None:
                values[name] = _CHECKS[name](value)
        except (TypeError, ValueError):
            given_once = isinstance(value, list) and len(value) == 1
            wrong, expected = value[0] if given_once else value, _EXAMPLES.get(name, "text")
            raise UsageError(f"{option(name)} takes {expected}, not {wrong!r}.") from None
    return Options(**values)


def command_line(directories: Sequence[str], options: Options) -> str:
    """The command that makes this report."""
    uses: dict[str, list[list[str]]] = {
        "where": [[f"{key}={spelled_exactly(value)}"] for key, value in options.where],
        "metric": [[metric] for metric in options.metric],
        "line": [[f"{name}={height:.12g}"] for name, height in options.line],
        "label": [[f"{key}={value}", name] for (key, value), name in options.label],
        "colour": [[key] for key in options.colour],
        "ylim": [[f"{limit:.12g}" for limit in options.ylim or ()]],
        "no_bands": [[]],
    }
    words = ["pgrun", "report", *directories]
    for name, value in vars(options).items():
        if value != getattr(Options, name):
            for arguments in uses.get(name, [[str(value)]]):
                words += [_flag(name), *arguments]
    return for_shell(*words)


def _flag(name: str) -> str:
    return f"--{name.replace('_', '-')}"


def _several(value: Any) -> tuple[Any, ...]:
    return (value,) if isinstance(value, str | numbers.Real) else tuple(value)


def _one_of(choices: Collection[str], value: Any) -> str:
    if value not in choices:
        raise ValueError
    return value


def _finite(value: Any) -> float:
    if not math.isfinite(value := float(value)):
        raise ValueError
    return value


def _count(value: Any) -> int:
    if not (1 <= (value := float(value)) <= 1e15 and value.is_integer()):
        raise ValueError
    return int(value)


def _condition(text: Any) -> Condition:
    key, value = str(text).split("=", 1)
    return key.strip().lstrip("+"), value.strip()


def _conditions(given: Any) -> tuple[Condition, ...]:
    if isinstance(given, Mapping):
        return tuple((str(key), value) for key, value in given.items())
    return tuple(map(_condition, _several(given)))


def _lines(given: Any) -> tuple[tuple[str, float], ...]:
    if isinstance(given, Mapping):
        return tuple((str(name), _finite(height)) for name, height in given.items())
    parts = [str(text).rpartition("=") for text in _several(given)]
    return tuple((name.strip(), _finite(height)) for name, _, height in parts)


def _labels(given: Any) -> tuple[tuple[Condition, str], ...]:
    return tuple((_condition(text), str(name)) for text, name in dict(given).items())


def _limits(given: Any) -> tuple[float, float]:
    low, high = map(_finite, given)
    if low >= high:
        raise ValueError
    return low, high


_CHECKS: dict[str, Any] = {
    "x": lambda value: _one_of(BUDGETS, value),
    "at": _count,
    "window": _count,
    "statistic": lambda value: _one_of(STATISTICS, value),
    "where": _conditions,
    "metric": lambda value: tuple(map(str, _several(value))) or Options.metric,
    "line": _lines,
    "label": _labels,
    "colour": lambda value: tuple(map(str, _several(value))),
    "ylim": _limits,
    "no_bands": bool,
    "output": os.fspath,
    **dict.fromkeys(("best_over", "split", "title", "xlabel", "ylabel"), str),
}
_EXAMPLES = {
    "x": "episodes, steps or updates",
    "at": "a whole number, 1 or more",
    "window": "a whole number, 1 or more",
    "statistic": "iqm, mean or median",
    "where": "a setting and its value, such as gamma=0.99",
    "line": 'a name and a number, such as "Rule of thumb=426"',
    "label": 'a setting and its name, such as baseline=none "No baseline"',
    "ylim": "two numbers, the lower first",
    "output": "a directory",
}
