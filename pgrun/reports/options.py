"""A report's options: checked, whether text or Python values, and matched to the runs' settings."""

import contextlib
import dataclasses
import math
import numbers
import os
from collections import Counter, defaultdict
from collections.abc import Collection, Mapping, Sequence
from typing import Any

from pgrun.config.schema import BUDGETS, UNUSED
from pgrun.config.trees import Values
from pgrun.messages import UsageError, option, suggest
from pgrun.reports.history import RETURN
from pgrun.reports.labels import distinct_values, short_values
from pgrun.reports.ranking import Ranking, Row, choices_of, values_of
from pgrun.reports.statistics import STATISTICS
from pgrun.store.run import Run
from pgrun.text import for_shell, spelled, spelled_exactly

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


_ALIASES = {"env": "env.id", "net.name": "net", "baseline.name": "baseline"}
_MOST_LISTED = 8


def full_key(flag: str, name: str, keys: Collection[str]) -> str:
    """The end of a key will do, such as `demand` for `env.kwargs.demand`, if only one ends so."""
    if (key := _ALIASES.get(name, name.removesuffix("._target_"))) in keys:
        return key
    if len(endings := [key for key in keys if key.endswith(f".{name}")]) == 1:
        return endings[0]
    if endings:
        raise UsageError(f"{option(flag)} {name} could mean {' or '.join(endings)}. Name one.")
    hint = suggest(name, keys, otherwise="Each run's config.yaml lists them.")
    raise UsageError(f"{option(flag)}: these runs have no setting {name}. {hint}")


def meant_values(flag: str, key: str, wanted: Any, among: Sequence[Values]) -> set[str]:
    """The reprs of the values of `key` that `wanted` names: one, or a list of alternatives."""
    values = distinct_values(key, among)
    labels, text = short_values(values), spelled_exactly(wanted)

    def named(text: str) -> set[str]:
        """In full, or failing that as a table shows it."""
        for spellings in (map(spelled_exactly, values), map(spelled, values), labels):
            pairs = zip(values, spellings, strict=True)
            if found := {repr(v) for v, s in pairs if _plain(s) == _plain(text)}:
                return found
        return set()

    if found := named(text):
        return found
    alternatives = [named(part) for part in text.removeprefix("[").removesuffix("]").split(",")]
    if not all(alternatives):
        listed = (
            ", ".join([*labels[:_MOST_LISTED], "…"][: len(labels)])
            or "none: it has no effect on them"
        )
        raise UsageError(f"{option(flag)} {key}={text} matches no run. Choose from {listed}.")
    return set.union(*alternatives)


def _plain(text: str) -> Any:
    """One form for the ways to type a value, such as 1e-3 and 0.001."""
    text = text.strip().strip("'\"")
    if text.startswith("[") and text.endswith("]"):
        return [_plain(part) for part in text[1:-1].split(",")]
    for kind in (int, float):
        with contextlib.suppress(ValueError):
            return kind(text)
    return text.lower() if text.lower() in ("true", "false", "null") else text


def selected(runs: Sequence[Run], where: Sequence[Condition]) -> list[Run]:
    """Those that meet the conditions, whose keys are in full. Conditions on one key are alternatives.

    A run meets any condition on a setting that has no effect on it.
    """
    if not where:
        return list(runs)
    values = [run.identity() | choices_of(run) | {"seed": run.settings.seed} for run in runs]
    allowed: dict[str, set[str]] = defaultdict(set)
    for key, wanted in where:
        allowed[key] |= meant_values("where", key, wanted, values)
    kept = [
        run
        for run, own in zip(runs, values, strict=True)
        if all(
            own.get(key) is UNUSED or repr(own.get(key)) in meant for key, meant in allowed.items()
        )
    ]
    if not kept:
        conditions = " and ".join(f"{key}={spelled_exactly(value)}" for key, value in where)
        raise UsageError(f"No run has {conditions} together. Leave one {option('where')} out.")
    return kept


class Names:
    """The user's own names for settings, from --label."""

    def __init__(self, options: Options, configurations: Sequence[Values]) -> None:
        keys = {key for values in configurations for key in values}
        self._names = []
        for (typed, value), name in options.label:
            key = full_key("label", typed, keys)
            self._names.append((key, meant_values("label", key, value, configurations), name))

    def _matching(self, values: Values) -> dict[str, str]:
        return {
            key: name
            for key, meant, name in self._names
            if key in values and repr(values[key]) in meant
        }

    def of(self, values: Values) -> str:
        """Empty if the user gave none."""
        return ", ".join(self._matching(values).values())

    def of_rows(
        self, rows: Sequence[Row], ranking: Ranking, without: Collection[str] = ()
    ) -> list[str]:
        """A label for each. A name that fits several is followed by what tells them apart."""
        settings = [{k: v for k, v in values_of(row).items() if k not in without} for row in rows]
        counts, labels = Counter(map(self.of, settings)), []
        for row, values in zip(rows, settings, strict=True):
            name, known, shown = (
                self.of(values),
                {*self._matching(values), *without},
                ranking.shown(row),
            )
            rest = {key: value for key, value in shown.items() if key not in known}
            if name and counts[name] > 1:
                name += f": {ranking.labels.pairs(rest or shown)}"
            labels.append(name or ranking.labels.pairs(rest) or "all seeds")
        return labels
