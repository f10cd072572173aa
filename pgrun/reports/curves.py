"""Learning curves across seeds, in one or more panels."""

import math
import textwrap
from collections import Counter
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np
from matplotlib.axes import Axes
from matplotlib.ticker import EngFormatter, MaxNLocator, PercentFormatter

from pgrun.config.schema import BUDGETS
from pgrun.config.trees import Values
from pgrun.messages import UsageError, option
from pgrun.reports.figures import (
    Figure,
    Look,
    mark_lines,
    mark_solved,
    palettes,
    rendered,
    styled,
    whole_sweeps,
)
from pgrun.reports.history import RETURN, SUCCESS_RATE
from pgrun.reports.labels import in_any_order
from pgrun.reports.options import Names, Options
from pgrun.reports.ranking import Ranking, Row, values_of
from pgrun.reports.scoring import Band, band_of
from pgrun.reports.statistics import STATISTICS
from pgrun.store.tables import INFO
from pgrun.text import counted, csv_bytes, grouped, spelled, spelled_exactly

_MOST_COLOURED, _MOST_PANELS = 8, 12
_MARKERS = ("", "o", "s", "^", "v", "D", "x", "+")
_AXIS_LABELS = {"episodes": "Episode", "steps": "Environment steps", "updates": "Update"}
_METRIC_NAMES = {RETURN: "Return", "episode/length": "Episode length", SUCCESS_RATE: "Success rate"}


class Panel(NamedTuple):
    """One set of axes."""

    ranking: Ranking
    bands: dict[Row, Band]  # in order of rank
    split: Values  # the value of --split that it holds, if any


def whole_panel(ranking: Ranking, metric: str, end: int | None = None) -> Panel:
    """It is empty where no run logs the metric."""
    is_logged = metric in ranking.scoring.metrics or not metric.startswith(INFO)
    # A table that fell short of --at is in a unit of its own.
    end = end if ranking.budget == {ranking.scoring.axis: end} else None
    bands = {row: band_of(ranking, row, metric, end) for row in ranking.rows if is_logged}
    return Panel(ranking, {row: band for row, band in bands.items() if band}, {})


def split_panels(panels: Sequence[Panel], key: str | None) -> list[list[Panel]]:
    """The panels of each figure. With a `key`, an environment's tables share one."""
    if not key:
        return [[panel] for panel in panels]
    parts = [
        Panel(
            panel.ranking,
            {row: panel.bands[row] for row in rows},
            {key: values_of(rows[0]).get(key)},
        )
        for panel in panels
        for rows in grouped(panel.bands, lambda row: repr(values_of(row).get(key)))
    ]
    figures = grouped(parts, lambda part: (part.ranking.env_id, part.ranking.scoring.axis))
    if (most := max(map(len, figures), default=0)) > _MOST_PANELS:
        raise UsageError(
            f"{option('split')} {key} needs {most} panels, and the limit is {_MOST_PANELS}. "
            f"Choose some with {option('where')} {key}=A,B."
        )
    return [sorted(own, key=lambda part: in_any_order(part.split[key])) for own in figures]


def curves_csv(panels: Sequence[Panel], metric: str) -> bytes:
    statistic = panels[0].ranking.statistic
    lines: list[Sequence[Any]] = [
        ["rank", "env", "setting", "metric", "x_unit", "x", statistic, "low", "high"]
    ]
    for ranking, bands, _ in panels:
        context = [
            f"{k}={spelled(v)}"
            for k, v in ranking.context.items()
            if v is not None or k not in BUDGETS
        ]
        for row, band in bands.items():
            rank = ranking.rows.index(row) + 1 if ranking.is_ranked else None
            own = [f"{k}={spelled_exactly(v)}" for k, v in ranking.shown(row).items()] or [
                "all seeds"
            ]
            same = (rank, ranking.env_id, " ".join(context + own), metric, ranking.scoring.axis)
            lines += [(*same, *point) for point in zip(*band, strict=True)]
    return csv_bytes(lines)


def returns_picture(rankings: Sequence[Ranking]) -> bytes:
    """The return of each of a sweep's tables, one above the other."""
    runs = [row.seeds[0].run for ranking in rankings for row in ranking.rows]
    look = Look(Options(), palettes(whole_sweeps(runs)), Names(Options(), []), [RETURN])
    panels = [whole_panel(ranking, RETURN) for ranking in rankings[:_MOST_PANELS]]
    with styled():
        figure = Figure((10, 4.8 * len(panels)))
        for axes, panel in zip(
            figure.subplots(len(panels), squeeze=False).flat, panels, strict=True
        ):
            _draw_whole(axes, panel, RETURN, look)
        return rendered(figure, "png")


def curves_figure(panels: Sequence[Panel], metric: str, look: Look) -> Figure:
    """One table's curves, or the panels of a split on shared axes."""
    if not panels[0].split:
        figure = Figure((10, 4.8))
        _draw_whole(figure.subplots(), panels[0], metric, look)
        return figure

    columns = 2 if len(panels) == 4 else min(len(panels), 3)
    rows = math.ceil(len(panels) / columns)
    figure = Figure((max(10, 4 * columns), 1.4 + 3.6 * rows))
    grid = figure.subplots(rows, columns, sharex=True, sharey=True, squeeze=False).ravel().tolist()
    for axes in grid[len(panels) :]:
        axes.remove()
    tasks = {panel.ranking.title(panel.split) for panel in panels}
    legends = []
    for index, (axes, panel) in enumerate(zip(grid, panels, strict=False)):
        legends.append(_draw(axes, panel, metric, look))
        ranking = panel.ranking
        name = look.names.of(panel.split) or ranking.labels.pairs(panel.split)
        task = ranking.title(panel.split) if len(tasks) > 1 else ""
        axes.set_title(textwrap.fill(f"{task} {name}".strip(), 45), fontsize=10)
        axes.tick_params(labelbottom=True)
        if index % columns:
            axes.set_ylabel("")
    task = tasks.pop() if len(tasks) == 1 else panels[0].ranking.env_id
    heading = look.heading(task, _description(panels, look))
    figure.suptitle(heading, x=0.01, ha="left", fontsize=11)

    shared = {label: line for legend in legends for label, line in legend.items()}
    if all(_style(shared[label]) == _style(v) for own in legends for label, v in own.items()):
        widest = max((len(part) for label in shared for part in label.split("\n")), default=1)
        across = max(int(11 * figure.get_figwidth()) // (widest + 6), 1)
        figure.legend(shared.values(), shared.keys(), loc="outside lower center", ncols=across)
    else:
        for axes, legend in zip(grid, legends, strict=False):
            axes.legend(legend.values(), legend.keys(), fontsize=8)
    return figure


def _style(line: Any) -> tuple[Any, ...]:
    return line.get_color(), line.get_gid(), line.get_marker()


def _draw_whole(axes: Axes, panel: Panel, metric: str, look: Look) -> None:
    if legend := _draw(axes, panel, metric, look):
        axes.legend(legend.values(), legend.keys(), loc="upper left", bbox_to_anchor=(1.01, 1))
    axes.set_title(look.heading(panel.ranking.title(), _description([panel], look), width=75))


def _description(panels: Sequence[Panel], look: Look) -> str:
    bands = {row: band for panel in panels for row, band in panel.bands.items()}
    counts = sorted({len(row.measured) for row in bands}) or [0]
    if counts == [1]:
        return "One seed"
    seeds = f"{counts[0]}" if len(counts) == 1 else f"{counts[0]} to {counts[-1]}"
    text = f"{STATISTICS[look.options.statistic].name.capitalize()} of {seeds} seeds"
    has_bands = any(np.isfinite(band.low).any() for band in bands.values())
    return f"{text}, with 95% bootstrap band" if has_bands and not look.options.no_bands else text


def _draw(axes: Axes, panel: Panel, metric: str, look: Look) -> dict[str, Any]:
    """Gives the legend's lines by their labels."""
    ranking, options = panel.ranking, look.options
    legend = _draw_curves(axes, panel, look)
    furthest = max((band.points[-1] for band in panel.bands.values()), default=0)
    budget = (ranking.budget or {}).get(ranking.scoring.axis, furthest)
    if furthest > 1.05 * budget:
        legend["Scored here"] = axes.axvline(budget, color="0.4", linestyle=":", linewidth=1)
    if metric == RETURN:
        legend |= mark_solved(axes, {row.values["env.solved_at"] for row in ranking.rows})
    legend |= mark_lines(axes.axhline, look.lines_for(metric))

    name, window = _METRIC_NAMES.get(metric, metric), ranking.scoring.window
    if window.size != 1:
        name += f" (smoothed over {ranking.scoring.covered})"
    elif window.unit == "updates" and metric.startswith(("episode/", "info/")):
        name += " (mean of each batch)"
    axes.set_xlabel(
        _AXIS_LABELS[ranking.scoring.axis] if options.xlabel is None else options.xlabel
    )
    axes.set_ylabel(textwrap.fill(name, 48) if options.ylabel is None else options.ylabel)
    axes.update_datalim([(0, 0)], updatey=False)  # a fixed limit would cut later panels short
    axes.margins(x=0)
    if options.ylim:
        axes.set_ylim(options.ylim)
    if metric == SUCCESS_RATE:
        axes.yaxis.set_major_formatter(PercentFormatter(1))
    if furthest >= 100_000:
        axes.xaxis.set_major_formatter(EngFormatter(sep=""))
    axes.xaxis.set_major_locator(MaxNLocator("auto", steps=[1, 2, 5, 10], integer=True))
    return legend


def _draw_curves(axes: Axes, panel: Panel, look: Look) -> dict[str, Any]:
    """Only the leaders get colours and labels."""
    palette, ranked = look.palettes[panel.ranking.env_id], list(panel.bands)
    leaders = sorted(
        ranked[:_MOST_COLOURED],
        key=lambda row: [*map(in_any_order, panel.ranking.shown(row).values())],
    )
    needs_dashes = len({palette.dashes(values_of(row)) for row in leaders}) > 1
    labels = look.names.of_rows(leaders, panel.ranking, without=panel.split)
    legend, seen = {}, Counter[Any]()
    for row, label in zip(leaders, labels, strict=True):
        band, colour = panel.bands[row], palette.colour(values_of(row))
        dashes = palette.dashes(values_of(row)) if needs_dashes else "-"
        (line,) = axes.plot(
            band.points,
            band.middle,
            color=colour,
            linestyle=dashes,
            gid=None if dashes == "-" else repr(dashes),  # get_linestyle does not tell them apart
            linewidth=1.5 if len(band.points) < 300 else 0.9,
            marker=_MARKERS[seen[colour, dashes]] if len(band.points) > 1 else "o",
            markevery=max(len(band.points) // 10, 1),
            markersize=4,
            zorder=20 - ranked.index(row),
        )
        seen[colour, dashes] += 1
        legend[textwrap.fill(label, 44)] = line
        if not look.options.no_bands:
            axes.fill_between(
                band.points, band.low, band.high, color=colour, alpha=0.15, linewidth=0, zorder=3
            )
    rest = [panel.bands[row] for row in ranked[_MOST_COLOURED:]]
    for band in rest:
        (line,) = axes.plot(band.points, band.middle, color="0.75", linewidth=0.7, zorder=2)
        legend[counted(len(rest), "other setting")] = line
    return legend
