"""Each setting's colour and dashes, which depend on its sweep and on no rank, metric or filter."""

import contextlib
from collections.abc import Sequence
from typing import Any

from msgspec.structs import replace

from pgrun.config.schema import BATCH_SIZES, BUDGETS, TASK_KEYS
from pgrun.config.trees import Values
from pgrun.errors import UsageError
from pgrun.reports.labels import in_any_order, varied_keys
from pgrun.reports.ranking import choices_of
from pgrun.store.run import CONFIG, Run, read_run
from pgrun.text import grouped

COLOURS = (
    # Okabe and Ito's, which colour-blind readers can tell apart, with a brown for their yellow.
    "#0072B2", "#D55E00", "#009E73", "#CC79A7", "#E69F00", "#56B4E9", "#000000", "#8C6D31",
    "#6A3D9A", "#B2182B", "#9DBB00", "#00C2B2", "#1B2A78", "#FF2E93", "#2F5D1E", "#B39DFF",
)  # fmt: skip
DASHES = ("-", (0, (4, 1.5)), (0, (1, 1)), (0, (5, 1.5, 1, 1.5)))


class Palette:
    """In a grid, one key is shown by dashes, so the others keep their colours when it is split."""

    def __init__(self, configurations: Sequence[Values], colour_keys: Sequence[str] = ()) -> None:
        varied = sorted(varied_keys(configurations))
        # Tasks and budgets have figures of their own, where their settings should look the same.
        keys = [k for k in varied if not k.startswith(TASK_KEYS) and k not in BUDGETS] or varied
        colour_keys = colour_keys or _all_but_the_dashed(configurations, keys)
        self._colours = _Numbering(configurations, colour_keys)
        self._dashes = _Numbering(configurations, [key for key in keys if key not in colour_keys])

    def colour(self, values: Values) -> str:
        return COLOURS[self._colours.of(values) % len(COLOURS)]

    def dashes(self, values: Values) -> Any:
        return DASHES[self._dashes.of(values) % len(DASHES)]


class _Numbering:
    """Numbers the combinations of some keys' values, in order."""

    def __init__(self, configurations: Sequence[Values], keys: Sequence[str]) -> None:
        self._keys = keys
        ordered = sorted(set(map(self._combination, configurations)))
        self._numbers = {combination: number for number, combination in enumerate(ordered)}
        self.count = len(ordered)

    def _combination(self, values: Values) -> tuple[Any, ...]:
        return tuple(in_any_order(values.get(key)) for key in self._keys)

    def of(self, values: Values) -> int:
        return self._numbers.get(self._combination(values), 0)


def _all_but_the_dashed(configurations: Sequence[Values], keys: Sequence[str]) -> list[str]:
    """Dashes go to the batch size, or else to the grid's key with the fewest values."""

    def count(keys: Sequence[str]) -> int:
        return _Numbering(configurations, keys).count

    for dashed in sorted(keys, key=lambda key: (key not in BATCH_SIZES, count([key]))):
        others = [key for key in keys if key != dashed]
        if others and count([dashed]) <= len(DASHES) and count(others) < count(keys):
            return others
    return list(keys)


def whole_sweeps(runs: Sequence[Run]) -> list[Values]:
    """The configurations of `runs`, and of the rest of any sweep that they are part of."""
    known, others = {run.path.parent for run in runs}, []
    for sweep in {run.root for run in runs if run.record.depth > 1}:
        for folder in set(sweep.iterdir()) - known:
            if config := next(folder.glob(f"seed_*/{CONFIG}"), None):
                with contextlib.suppress(UsageError):  # a damaged run that nobody asked about
                    others.append(read_run(config.parent))
    distinct = {repr(replace(run.settings, seed=0)): run for run in (*runs, *others)}
    return [run.settings.identity() | choices_of(run) for run in distinct.values()]


def palettes(
    configurations: Sequence[Values], colour_keys: Sequence[str] = ()
) -> dict[str, Palette]:
    """One for each `env.id`, since each has a recipe of its own."""
    by_env = grouped(configurations, lambda values: values["env.id"])
    return {own[0]["env.id"]: Palette(own, colour_keys) for own in by_env}
