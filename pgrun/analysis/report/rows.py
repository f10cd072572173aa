"""Comparisons as rows: for the terminal, the page and the CSV files."""

import math
from collections.abc import Sequence
from typing import Any

from pgrun.analysis.report.comparison import Comparison
from pgrun.analysis.report.seed_group import Band, SeedGroup
from pgrun.config.schema import BUDGETS
from pgrun.text import csv_bytes, number, shown_path, span, spelled, table

_MOST_TERMINAL_ROWS, _MOST_NAMED_RUNS = 50, 10

# A comparison, and its groups' bands by their place in it.
Panel = tuple[Comparison, dict[int, Band]]


def _share(value: float) -> str:
    return "-" if math.isnan(value) else f"{value:.0%}"


def _seeds(group: SeedGroup) -> str:
    scored, total = len(group.scored), len(group.histories)
    unfinished = f" ({group.unfinished} unfinished)" * bool(group.unfinished)
    return f"{scored}" + f" of {total}" * (scored < total) + unfinished


def table_rows(comparison: Comparison) -> list[list[str]]:
    rows = [[
        "#", *comparison.varied, "seeds", "failed", "IQM", "95% interval", "area", "solved",
        "steps to solve", "P(best > this)",
    ]]  # fmt: skip
    for rank, g in enumerate(comparison.groups, 1):
        rows.append([
            str(rank) if comparison.is_ranked else "-", *map(spelled, g.values.values()), _seeds(g),
            str(g.failed), number(g.score), span(g.low, g.high), number(g.area), _share(g.solved),
            number(g.steps_to_solve), _share(g.best_beats),
        ])  # fmt: skip
    return rows if comparison.is_ranked else [row[:-1] for row in rows]


def terminal_text(comparison: Comparison) -> str:
    named = comparison.left_out()
    if (more := len(named) - _MOST_NAMED_RUNS) > 0:
        named[_MOST_NAMED_RUNS:] = [f"... and {more} more, which pgrun report's page names."]
    if not comparison.has_episodes:
        nothing = f"{comparison.title}: no run has logged an episode, so there is nothing to rank."
        return "\n".join(["", nothing, *named, ""])
    rows = table_rows(comparison)[: _MOST_TERMINAL_ROWS + 1]
    lines = ["", comparison.heading, table(rows, 1 + len(comparison.varied))]
    if (hidden := len(comparison.groups) - _MOST_TERMINAL_ROWS) > 0:
        lines.append(f"... and {hidden} more in results.csv")
    lines += filter(None, [comparison.verdict(), *named, *comparison.notes])
    if best := comparison.best_run():
        lines.append(f"Best run     {shown_path(best)}")
    return "\n".join([*lines, ""])


def results_csv(comparisons: Sequence[Comparison]) -> bytes:
    keys = list(dict.fromkeys(key for c in comparisons for key in (*c.context, *c.varied)))
    rows: list[list[Any]] = [[
        "rank", "env", *keys, "seeds", "failed", "unfinished", "budget", "budget_unit", "iqm", "iqm_low",
        "iqm_high", "area", "solved", "steps_to_solve", "best_beats", "not_scored",
    ]]  # fmt: skip
    for comparison in comparisons:
        for rank, g in enumerate(comparison.groups, 1):
            own = [g.all_values.get(key) for key in keys]
            cells = [spelled(value) if isinstance(value, list | bool) else value for value in own]
            rows.append([
                rank if comparison.is_ranked else None, comparison.env_id, *cells, len(g.scored),
                g.failed, g.unfinished, g.budget[g.unit], g.unit, g.score, g.low, g.high, g.area,
                g.solved, g.steps_to_solve, g.best_beats, len(g.histories) - len(g.scored),
            ])  # fmt: skip
    return csv_bytes(rows)


def curves_csv(panels: Sequence[Panel], metric: str) -> bytes:
    rows: list[Sequence[Any]] = [
        ["rank", "env", "setting", "metric", "x_unit", "x", "iqm", "low", "high"]
    ]
    for comparison, bands in panels:
        context = [
            f"{key}={spelled(value)}"
            for key, value in comparison.context.items()
            if value is not None or key not in BUDGETS
        ]
        for place, band in bands.items():
            rank = place + 1 if comparison.is_ranked else None
            label = " ".join([*context, comparison.groups[place].label])
            same = (rank, comparison.env_id, label, metric, comparison.axis)
            rows += [(*same, *point) for point in zip(*vars(band).values(), strict=True)]
    return csv_bytes(rows)
