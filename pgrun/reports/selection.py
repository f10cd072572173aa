"""Find the settings and values that a report's options name."""

import contextlib
from collections import Counter, defaultdict
from collections.abc import Collection, Sequence
from typing import Any

from pgrun.caller import option
from pgrun.config.schema import UNUSED
from pgrun.config.trees import Values
from pgrun.errors import UsageError, suggest
from pgrun.reports.labels import distinct_values, short_values
from pgrun.reports.options import Condition, Options
from pgrun.reports.ranking import Ranking, Row, choices_of, values_of
from pgrun.store.run import Run
from pgrun.text import spelled, spelled_exactly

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
