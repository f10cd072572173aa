"""Find the settings and values that a report's options name."""

import contextlib
from collections import defaultdict
from collections.abc import Collection, Sequence
from typing import Any

from pgrun.errors import UsageError, suggest
from pgrun.reports.cohorts import Values, experiment_values, in_any_order
from pgrun.reports.labels import short_values
from pgrun.reports.options import Condition
from pgrun.store.run import Run
from pgrun.text import spelled, spelled_exactly

_ALIASES = {"env": "env.id", "net.name": "net", "baseline.name": "baseline"}
_MOST_LISTED = 8


def full_key(option: str, name: str, keys: Collection[str]) -> str:
    """The end of a key will do, such as `demand` for `env.kwargs.demand`, if only one ends so."""
    if (key := _ALIASES.get(name, name.removesuffix("._target_"))) in keys:
        return key
    if len(endings := [key for key in keys if key.endswith(f".{name}")]) == 1:
        return endings[0]
    if endings:
        raise UsageError(f"{option} {name} could mean {' or '.join(endings)}. Name one.")
    hint = suggest(name, keys, otherwise="Each run's config.yaml lists them.")
    raise UsageError(f"{option}: these runs have no setting {name}. {hint}")


def meant_values(option: str, key: str, wanted: Any, among: Sequence[Values]) -> set[str]:
    """The reprs of the values of `key` that `wanted` names: one, or a list of alternatives."""
    present = {repr(values.get(key)): values.get(key) for values in among}
    values = sorted(present.values(), key=in_any_order)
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
        listed = ", ".join(labels[:_MOST_LISTED]) + ", …" * (len(labels) > _MOST_LISTED)
        raise UsageError(f"{option} {key}={text} matches no run. Choose from {listed}.")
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
    """Those that meet the conditions, whose keys are in full. Conditions on one key are alternatives."""
    if not where:
        return list(runs)
    values = [experiment_values(run.settings) | {"seed": run.settings.seed} for run in runs]
    allowed: dict[str, set[str]] = defaultdict(set)
    for key, wanted in where:
        allowed[key] |= meant_values("--where", key, wanted, values)
    kept = [
        run
        for run, own in zip(runs, values, strict=True)
        if all(repr(own.get(key)) in meant for key, meant in allowed.items())
    ]
    if not kept:
        conditions = " and ".join(f"{key}={spelled_exactly(value)}" for key, value in where)
        raise UsageError(f"No run has {conditions} together. Leave one --where out.")
    return kept
