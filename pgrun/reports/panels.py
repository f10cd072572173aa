"""What the curve figures show: which settings share a panel, and what each is called."""

import dataclasses
from collections import Counter, defaultdict
from collections.abc import Collection, Sequence

from pgrun.errors import UsageError
from pgrun.reports.cohorts import Values, in_any_order
from pgrun.reports.options import Options
from pgrun.reports.ranking import Comparison
from pgrun.reports.seed_group import Band, SeedGroup
from pgrun.reports.selection import full_key, meant_values

MOST_PANELS = 12


@dataclasses.dataclass(frozen=True)
class Panel:
    comparison: Comparison
    bands: dict[SeedGroup, Band]  # in order of rank
    split: Values = dataclasses.field(default_factory=dict)  # the value of --split that it holds


def whole_panel(comparison: Comparison, metric: str, end: int | None = None) -> Panel:
    """It is empty where no run logs the metric."""
    groups = comparison.groups if comparison.logs(metric) else []
    # A table that fell short of --at is in a unit of its own.
    end = end if comparison.budget == {comparison.axis: end} else None
    bands = {group: group.band(metric, comparison.axis, end) for group in groups}
    return Panel(comparison, {group: band for group, band in bands.items() if band})


def split_panels(panels: Sequence[Panel], key: str | None) -> list[list[Panel]]:
    """The panels of each figure. With a `key`, an environment's tables share one."""
    if not key:
        return [[panel] for panel in panels]
    figures = defaultdict(list)
    for panel in panels:
        parts: dict[str, Panel] = {}
        for group, band in panel.bands.items():
            value = group.all_values.get(key)
            part = parts.setdefault(repr(value), Panel(panel.comparison, {}, {key: value}))
            part.bands[group] = band
        for part in parts.values():
            figures[panel.comparison.env_id, panel.comparison.axis].append(part)
    if (most := max(map(len, figures.values()), default=0)) > MOST_PANELS:
        raise UsageError(
            f"--split {key} needs {most} panels, and the limit is {MOST_PANELS}. "
            f"Choose some with --where {key}=A,B."
        )
    return [sorted(own, key=lambda p: in_any_order(p.split[key])) for own in figures.values()]


class Names:
    """The user's own names for settings, from --label."""

    def __init__(self, options: Options, experiments: Sequence[Values]) -> None:
        keys = {key for values in experiments for key in values}
        self._names = []
        for (typed, value), name in options.label:
            key = full_key("--label", typed, keys)
            self._names.append((key, meant_values("--label", key, value, experiments), name))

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
        self, groups: Sequence[SeedGroup], comparison: Comparison, without: Collection[str] = ()
    ) -> list[str]:
        """A label for each. A name that fits several is followed by what tells them apart."""
        settings = [{k: v for k, v in g.all_values.items() if k not in without} for g in groups]
        counts, labels = Counter(map(self.of, settings)), []
        for group, values in zip(groups, settings, strict=True):
            name, known = self.of(values), {*self._matching(values), *without}
            rest = {key: value for key, value in group.values.items() if key not in known}
            if name and counts[name] > 1:
                name += f": {comparison.labels.pairs(rest or group.values)}"
            labels.append(name or comparison.labels.pairs(rest) or "all seeds")
        return labels
