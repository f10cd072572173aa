"""The ranked table that ends a sweep, and `pgrun report`."""

import math
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from pgrun.analysis.report.board import write_seed_bands
from pgrun.analysis.report.comparison import Band, Comparison, compare
from pgrun.analysis.report.curves import EPISODE_METRICS, RETURN, History
from pgrun.config.schema import RECENT_EPISODES
from pgrun.errors import UsageError, suggest
from pgrun.store.directory import existing, find_runs
from pgrun.store.files import write_whole, writing
from pgrun.store.run import Run
from pgrun.text import csv_bytes, number, shown_path, span, spelled, table, typed_path

_MOST_TERMINAL_ROWS = 50


def heading(comparison: Comparison) -> str:
    return (
        f"{comparison.env_id}, ranked by the mean of the last {RECENT_EPISODES} returns "
        f"at {comparison.budget:,.0f} {comparison.axis}"
    )


def ranked_rows(comparison: Comparison) -> list[list[str]]:
    def share(value: float) -> str:
        return "-" if math.isnan(value) else f"{value:.0%}"

    rows = [
        [
            "#",
            *comparison.varied,
            "seeds",
            "failed",
            "IQM",
            "95% interval",
            "area",
            "solved",
            "steps to solve",
            "best beats it",
        ]
    ]
    for rank, s in enumerate(comparison.groups, 1):
        seeds = f"{len(s.histories)}" + f" ({s.unfinished} unfinished)" * bool(s.unfinished)
        rows.append([
            str(rank), *map(spelled, s.values.values()), seeds, str(s.failed), number(s.score),
            span(s.low, s.high), number(s.area), share(s.solved), number(s.steps_to_solve),
            share(s.best_beats),
        ])  # fmt: skip
    return rows


def _print_ranking(comparison: Comparison) -> None:
    if not comparison.budget:
        print(f"\n{comparison.env_id}: no run has logged an episode, so there is nothing to rank.")
        return
    rows = ranked_rows(comparison)
    print(
        f"\n{heading(comparison)}\n{table(rows[: _MOST_TERMINAL_ROWS + 1], 1 + len(comparison.varied))}"
    )
    if (hidden := len(comparison.groups) - _MOST_TERMINAL_ROWS) > 0:
        print(f"... and {hidden} more in results.csv")
    print("\n".join(filter(None, [comparison.verdict(), *comparison.notes, " "])).rstrip(" "))


def _results_csv(comparisons: Sequence[Comparison]) -> bytes:
    keys = list(dict.fromkeys(key for comparison in comparisons for key in comparison.varied))
    rows: list[list[Any]] = [[
        "rank", "env", *keys, "seeds", "failed", "unfinished", "budget", "budget_unit", "iqm", "iqm_low",
        "iqm_high", "area", "solved", "steps_to_solve", "best_beats",
    ]]  # fmt: skip
    for comparison in comparisons:
        for rank, s in enumerate(comparison.groups, 1):
            own = [s.values.get(key) for key in keys]
            cells = [spelled(value) if isinstance(value, list | bool) else value for value in own]
            rows.append([
                rank, comparison.env_id, *cells, len(s.histories), s.failed, s.unfinished,
                comparison.budget, comparison.axis, s.score, s.low, s.high, s.area, s.solved,
                s.steps_to_solve, s.best_beats,
            ])  # fmt: skip
    return csv_bytes(rows)


def _panels(
    comparisons: Sequence[Comparison], metric: str
) -> list[tuple[Comparison, dict[int, Band]]]:
    return [
        (c, {rank: band for rank, s in enumerate(c.groups) if (band := c.band(s, metric))})
        for c in comparisons
    ]


def sum_up(root: Path, runs: Sequence[Run], plot: bool) -> None:
    histories = [History(run) for run in runs]
    comparisons = compare(histories)
    for comparison in comparisons:
        _print_ranking(comparison)
    write_whole(root / "results.csv", _results_csv(comparisons))
    write_seed_bands(histories)
    if plot:
        from pgrun.analysis.report import figures

        with figures.styled():
            figure = figures.curves_figure(_panels(comparisons, RETURN), RETURN)
            write_whole(root / "returns.png", figures.rendered(figure, "png"))


def report(
    directories: Sequence[str],
    metric: str,
    x: str | None,
    best_over: str | None,
    output: str | None,
) -> None:
    from pgrun.analysis.report import figures
    from pgrun.analysis.report.page import html_page

    roots = [existing(name) for name in directories]
    runs = {run.path: run for root in roots for run in find_runs(root)}
    histories = [History(run) for run in runs.values()]
    metric = _known_metric(metric, histories)
    comparisons = compare(histories, x, best_over)
    panels = _panels(comparisons, metric)

    files = {"results.csv": _results_csv(comparisons), "curves.csv": _curves_csv(panels, metric)}
    pictures: list[list[bytes]] = []
    with figures.styled():
        for index, panel in enumerate(panels, 1):
            drawn = {
                "curves": figures.curves_figure([panel], metric),
                "ranking": figures.ranking_figure(panel[0]) if panel[0].budget else None,
                "heat_map": figures.heat_map(panel[0]),
            }
            pictures.append([])
            for name, figure in drawn.items():
                if figure:
                    stem = name if len(panels) == 1 else f"{name}_{index}"
                    files[f"{stem}.png"] = figures.rendered(figure, "png")
                    figure.set_layout_engine("none")  # keep the layout just worked out
                    files[f"{stem}.pdf"] = figures.rendered(figure, "pdf")
                    pictures[-1].append(files[f"{stem}.png"])
    sections = [
        (c, heading(c), ranked_rows(c), images)
        for c, images in zip(comparisons, pictures, strict=True)
    ]
    files["report.html"] = html_page(sections).encode()

    folder = typed_path(output) if output else roots[0] / "report"
    with writing(folder):
        folder.mkdir(parents=True, exist_ok=True)
    for name, content in files.items():
        write_whole(folder / name, content)
    for comparison in comparisons:
        _print_ranking(comparison)
    print(f"Report       {shown_path(folder / 'report.html')}")


def _known_metric(name: str, histories: Sequence[History]) -> str:
    """The full tag. Its last part, or its column in episodes.csv, will do as well."""
    known: dict[str, str] = {column: tag for tag, column in EPISODE_METRICS.items()}
    known |= {alias: tag for tag in EPISODE_METRICS for alias in (tag, tag.partition("/")[2])}
    for history in histories:
        if name in known:
            break
        known = {
            alias: tag for tag in history.metrics() for alias in (tag, tag.partition("/")[2])
        } | known
    if name not in known:
        raise UsageError(f"These runs log no metric {name}. {suggest(name, set(known.values()))}")
    return known[name]


def _curves_csv(panels: Sequence[tuple[Comparison, dict[int, Band]]], metric: str) -> bytes:
    rows: list[Sequence[Any]] = [
        ["rank", "env", "setting", "metric", "x_unit", "x", "iqm", "low", "high"]
    ]
    for comparison, bands in panels:
        for rank, band in bands.items():
            same = (
                rank + 1,
                comparison.env_id,
                comparison.groups[rank].label,
                metric,
                comparison.axis,
            )
            rows += [(*same, *point) for point in zip(*vars(band).values(), strict=True)]
    return csv_bytes(rows)
