"""Comparisons as rows: for the terminal, the page and the CSV files."""

import math
from collections.abc import Sequence
from typing import Any, NamedTuple

from pgrun.config.schema import BUDGETS
from pgrun.reports.history import SUCCESS_RATE
from pgrun.reports.labels import clipped
from pgrun.reports.panels import Panel
from pgrun.reports.ranking import Comparison
from pgrun.reports.seed_group import SeedGroup
from pgrun.store.tables import INFO
from pgrun.text import (
    TERMINAL_WIDTH,
    csv_bytes,
    fitted_table,
    number,
    shown_path,
    span,
    spelled,
    spelled_exactly,
    table,
    wrapped,
)

_MOST_TERMINAL_ROWS, _MOST_TERMINAL_METRICS, _MOST_NAMED_RUNS = 50, 8, 10


class Table(NamedTuple):
    rows: list[list[str]]  # the headings first
    text_columns: int  # the rank and the settings, which come before the numbers


def _share(value: float) -> str:
    return "-" if math.isnan(value) else f"{value:.0%}"


def _seeds(group: SeedGroup) -> str:
    scored, total = len(group.scored), len(group.histories)
    unfinished = f" ({group.unfinished} unfinished)" * bool(group.unfinished)
    return f"{scored}" + f" of {total}" * (scored < total) + unfinished


def table_of(comparison: Comparison, groups: Sequence[SeedGroup], metrics: Sequence[str]) -> Table:
    """Without the columns that would be empty."""
    labels = comparison.labels
    texts = [("#", [str(rank + 1) for rank in range(len(groups))])] * comparison.is_ranked
    texts += [
        (labels.keys[key], [labels.value(key, group.values[key]) for group in groups])
        for key in comparison.varied
    ]
    score = "IQM" if comparison.statistic == "iqm" else comparison.statistic
    numbers = [
        ("seeds", [_seeds(g) for g in groups]),
        ("failed", [str(g.failed) for g in groups] if any(g.failed for g in groups) else []),
        (score, [number(g.score) for g in groups]),
        ("95% interval", [span(g.low, g.high) for g in groups]),
        ("area", [number(g.area) for g in groups]),
        ("solved", [_share(g.solved) for g in groups]),
        ("steps to solve", [number(g.steps_to_solve) for g in groups]),
        ("P(best > this)", [_share(g.best_beats) for g in groups]),
    ]
    taken = {name for name, _ in (*texts, *numbers)}
    names = [m if m.removeprefix(INFO) in taken else m.removeprefix(INFO) for m in metrics]
    for metric, name in zip(metrics, clipped(names), strict=True):
        form = _share if metric == SUCCESS_RATE else number
        numbers.append((name, [form(group.value_of(metric)) for group in groups]))
    columns = texts + [(name, cells) for name, cells in numbers if set(cells) - {"-"}]
    rows = zip(*([name, *cells] for name, cells in columns), strict=True)
    return Table([list(row) for row in rows], len(texts))


def _fitted(rows: list[list[str]], text_columns: int) -> str:
    """In one piece if it can be, with headings of two lines if that is enough."""
    halves = [_in_two_lines(name) for name in rows[0]]
    tall = [*map(list, zip(*halves, strict=True)), *rows[1:]]
    for text in (table(rows, text_columns), table(tall, text_columns)):
        if max(map(len, text.splitlines())) <= TERMINAL_WIDTH:
            return text
    if rows[0][0] != "#":  # the pieces need a column in common
        rows = [[str(index or "row"), *row] for index, row in enumerate(rows)]
        text_columns += 1
    return fitted_table(rows, text_columns)


def _in_two_lines(name: str) -> tuple[str, str]:
    cuts = [index + 1 for index, letter in enumerate(name) if letter in " _."]
    cut = min(cuts, key=lambda cut: max(cut, len(name) - cut), default=0)
    return name[:cut].strip(), name[cut:]


def _paragraph(text: str, pause: str) -> str:
    """If it needs a second line, that starts at the last `pause`."""
    before, found, after = text.rpartition(pause)
    if len(text) <= TERMINAL_WIDTH or not found:
        return wrapped(text)
    return f"{wrapped(before + found[0])}\n{wrapped(found[2:] + after)}"


def terminal_text(comparison: Comparison) -> str:
    named = comparison.left_out()
    if (more := len(named) - _MOST_NAMED_RUNS) > 0:
        named[_MOST_NAMED_RUNS:] = [f"... and {more} more, listed in pgrun report's report.html."]
    if not comparison.has_episodes:
        nothing = f"{comparison.title}: no run has logged an episode, so there is nothing to rank."
        return "\n".join(["", wrapped(nothing), *named, ""])
    groups, metrics = comparison.groups, comparison.info_metrics
    shown = table_of(comparison, groups[:_MOST_TERMINAL_ROWS], metrics[:_MOST_TERMINAL_METRICS])
    pause = ", ranked by" if comparison.is_ranked else ", listed separately"
    lines = ["", _paragraph(comparison.heading, pause), _fitted(*shown)]
    if (hidden := len(groups) - _MOST_TERMINAL_ROWS) > 0:
        lines.append(f"... and {hidden} more in results.csv")
    if (hidden := len(metrics) - _MOST_TERMINAL_METRICS) > 0:
        lines.append(f"... and {hidden} more of your metrics in results.csv")
    if verdict := comparison.verdict():
        lines.append(_paragraph(verdict, ". It is ahead"))
    lines += [*named, *map(wrapped, comparison.notes)]
    if best := comparison.best_run():
        lines.append(f"Best run     {shown_path(best)}")
    return "\n".join([*lines, ""])


def result_records(comparisons: Sequence[Comparison]) -> list[dict[str, Any]]:
    """A mapping for each row of each table, all with the same keys."""
    keys = list(dict.fromkeys(key for c in comparisons for key in (*c.context, *c.all_varied)))
    metrics = list(dict.fromkeys(metric for c in comparisons for metric in c.info_metrics))
    return [
        {
            "rank": rank if c.is_ranked else None,
            "env": c.env_id,
            **{key: g.all_values.get(key) for key in keys},
            "seeds": len(g.scored),
            "failed": g.failed,
            "unfinished": g.unfinished,
            "budget": g.budget[g.unit],
            "budget_unit": g.unit,
            c.statistic: g.score,
            f"{c.statistic}_low": g.low,
            f"{c.statistic}_high": g.high,
            "area": g.area,
            "solved": g.solved,
            "steps_to_solve": g.steps_to_solve if math.isfinite(g.steps_to_solve) else math.nan,
            "best_beats": g.best_beats,
            "not_scored": len(g.histories) - len(g.scored),
            **{metric: g.value_of(metric) if c.logs(metric) else math.nan for metric in metrics},
        }
        for c in comparisons
        for rank, g in enumerate(c.groups, 1)
    ]


def results_csv(comparisons: Sequence[Comparison]) -> bytes:
    records = result_records(comparisons)
    rows = [[spelled(v) if isinstance(v, list | bool) else v for v in r.values()] for r in records]
    return csv_bytes([list(records[0]), *rows])


def curves_csv(panels: Sequence[Panel], metric: str) -> bytes:
    statistic = panels[0].comparison.statistic
    rows: list[Sequence[Any]] = [
        ["rank", "env", "setting", "metric", "x_unit", "x", statistic, "low", "high"]
    ]
    for panel in panels:
        comparison = panel.comparison
        context = [
            f"{key}={spelled(value)}"
            for key, value in comparison.context.items()
            if value is not None or key not in BUDGETS
        ]
        for group, band in panel.bands.items():
            rank = comparison.groups.index(group) + 1 if comparison.is_ranked else None
            own = [f"{k}={spelled_exactly(v)}" for k, v in group.values.items()] or ["all seeds"]
            same = (rank, comparison.env_id, " ".join(context + own), metric, comparison.axis)
            rows += [(*same, *point) for point in zip(*vars(band).values(), strict=True)]
    return csv_bytes(rows)
