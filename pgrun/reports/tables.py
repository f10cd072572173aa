"""Rankings as tables: for the terminal, the page and results.csv."""

import math
from collections.abc import Sequence
from typing import Any

from pgrun.config.schema import UNUSED
from pgrun.reports.history import SUCCESS_RATE
from pgrun.reports.labels import clipped
from pgrun.reports.ranking import AREA, SCORE, TO_SOLVE, Ranking, Row, seeds_of, values_of
from pgrun.reports.scoring import main_unit
from pgrun.store.tables import INFO
from pgrun.text import (
    TERMINAL_WIDTH,
    csv_bytes,
    fitted_table,
    number,
    shown_path,
    span,
    spelled,
    table,
    wrapped,
)

_MOST_TERMINAL_ROWS, _MOST_TERMINAL_METRICS, _MOST_NAMED_RUNS = 50, 8, 10


def _share(value: float) -> str:
    return "-" if math.isnan(value) else f"{value:.0%}"


def _seeds(row: Row) -> str:
    scored, total = len(row.measured), len(row.seeds)
    text = f"{scored} of {total}" if scored < total else str(scored)
    return f"{text} ({row.unfinished} unfinished)" if row.unfinished else text


def cells_of(
    ranking: Ranking, rows: Sequence[Row], metrics: Sequence[str]
) -> tuple[list[list[str]], int]:
    """The headings and each row, without empty columns; and how many columns precede the numbers."""
    labels = ranking.labels
    texts = [("#", [str(rank + 1) for rank in range(len(rows))])] if ranking.is_ranked else []
    texts += [
        (labels.keys[key], [labels.value(key, values_of(row).get(key)) for row in rows])
        for key in ranking.columns
    ]
    numbers = [
        ("seeds", [_seeds(row) for row in rows]),
        ("failed", [str(row.failed) for row in rows] if any(row.failed for row in rows) else []),
        (ranking.statistic.replace("iqm", "IQM"), [number(row[SCORE]) for row in rows]),
        ("95% interval", [span(row["low"], row["high"]) for row in rows]),
        ("area", [number(row[AREA]) for row in rows]),
        ("solved", [_share(row["solved"]) for row in rows]),
        ("steps to solve", [number(row[TO_SOLVE]) for row in rows]),
        ("P(best > this)", [_share(row["best_beats"]) for row in rows]),
    ]
    taken = {name for name, _ in (*texts, *numbers)}
    names = [m if m.removeprefix(INFO) in taken else m.removeprefix(INFO) for m in metrics]
    for metric, name in zip(metrics, clipped(names), strict=True):
        form = _share if metric == SUCCESS_RATE else number
        numbers.append((name, [form(row[metric]) for row in rows]))
    columns = texts + [(name, cells) for name, cells in numbers if set(cells) - {"-"}]
    return list(map(list, zip(*([name, *cells] for name, cells in columns), strict=True))), len(
        texts
    )


def left_out(ranking: Ranking) -> list[str]:
    """A line for each run that is not scored, or not plotted. Those with a bad log come first."""
    bad, short = [], []
    for row in ranking.all_rows:
        for seed in row.seeds:
            if seed.problem:
                bad.append(f"Not {'plotted' if seed in row.measured else 'scored'}: {seed.problem}")
            elif seed not in row.measured:
                reach = seed.reach(unit := main_unit(row.seeds, row.budget))
                state = f"is at {reach:,.0f} {unit}" if reach else "has logged no episode"
                short.append(f"Not scored: {shown_path(seed.run.path)} {state}.")
    return bad + short


def has_episodes(ranking: Ranking) -> bool:
    return any(seed.reach("steps") for seed in seeds_of(ranking.all_rows))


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


def terminal_text(ranking: Ranking, file: str = "results.csv") -> str:
    named = left_out(ranking)
    if (more := len(named) - _MOST_NAMED_RUNS) > 0:
        named[_MOST_NAMED_RUNS:] = [f"... and {more} more, listed in pgrun report's report.html."]
    if not has_episodes(ranking):
        nothing = f"{ranking.title()}: no run has logged an episode, so there is nothing to rank."
        return "\n".join(["", wrapped(nothing), *named, ""])
    rows, metrics = ranking.rows, ranking.scoring.metrics
    shown = cells_of(ranking, rows[:_MOST_TERMINAL_ROWS], metrics[:_MOST_TERMINAL_METRICS])
    pause = ", ranked by" if ranking.is_ranked else ", listed separately"
    lines = ["", _paragraph(ranking.heading, pause), _fitted(*shown)]
    if (hidden := len(rows) - _MOST_TERMINAL_ROWS) > 0:
        lines.append(f"... and {hidden} more in {file}")
    if (hidden := len(metrics) - _MOST_TERMINAL_METRICS) > 0:
        lines.append(f"... and {hidden} more of your metrics in {file}")
    if verdict := ranking.verdict():
        lines.append(_paragraph(verdict, ". It is ahead"))
    lines += [*named, *map(wrapped, ranking.notes)]
    if best := ranking.best_run():
        lines.append(f"Best run     {shown_path(best)}")
    return "\n".join([*lines, ""])


def result_records(rankings: Sequence[Ranking]) -> list[dict[str, Any]]:
    """A mapping for each row of each table, all with the same keys."""
    keys = dict.fromkeys(key for r in rankings for key in (*r.context, *r.varied, *r.columns))
    metrics = dict.fromkeys(metric for ranking in rankings for metric in ranking.scoring.metrics)

    def record(ranking: Ranking, rank: int, row: Row) -> dict[str, Any]:
        values, unit = values_of(row), main_unit(row.seeds, row.budget)
        return {
            "rank": rank if ranking.is_ranked else None,
            "env": ranking.env_id,
            **{key: None if values.get(key) is UNUSED else values.get(key) for key in keys},
            "seeds": len(row.measured),
            "failed": row.failed,
            "unfinished": row.unfinished,
            "budget": row.budget[unit],
            "budget_unit": unit,
            ranking.statistic: row[SCORE],
            f"{ranking.statistic}_low": row["low"],
            f"{ranking.statistic}_high": row["high"],
            AREA: row[AREA],
            "solved": row["solved"],
            TO_SOLVE: row[TO_SOLVE] if math.isfinite(row[TO_SOLVE]) else math.nan,
            "best_beats": row["best_beats"],
            "not_scored": len(row.seeds) - len(row.measured),
            **{metric: row[metric] for metric in metrics},
        }

    return [
        record(ranking, *ranked) for ranking in rankings for ranked in enumerate(ranking.rows, 1)
    ]


def results_csv(rankings: Sequence[Ranking]) -> bytes:
    records = result_records(rankings)
    rows = [[spelled(v) if isinstance(v, list | bool) else v for v in r.values()] for r in records]
    return csv_bytes([list(records[0]), *rows])
