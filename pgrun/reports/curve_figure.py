"""Learning curves across seeds, in one or more panels."""

import math
import textwrap
from collections import Counter
from collections.abc import Sequence
from typing import Any

import numpy as np
from matplotlib.axes import Axes
from matplotlib.ticker import EngFormatter, MaxNLocator, PercentFormatter

from pgrun.reports.cohorts import in_any_order
from pgrun.reports.figures import Figure, Look, mark_lines, mark_solved
from pgrun.reports.history import RETURN, SUCCESS_RATE
from pgrun.reports.panels import Panel
from pgrun.reports.statistics import STATISTICS

_MOST_COLOURED = 8
_MARKERS = ("", "o", "s", "^", "v", "D", "x", "+")
_AXIS_LABELS = {"episodes": "Episode", "steps": "Environment steps", "updates": "Update"}
_METRIC_NAMES = {RETURN: "Return", "episode/length": "Episode length", SUCCESS_RATE: "Success rate"}


def stacked_figure(panels: Sequence[Panel], look: Look) -> Figure:
    """The return of each of a sweep's tables, one above the other."""
    figure = Figure((10, 4.8 * len(panels)))
    for axes, panel in zip(figure.subplots(len(panels), squeeze=False).flat, panels, strict=True):
        _draw_whole(axes, panel, RETURN, look)
    return figure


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
    tasks = {panel.comparison.title_without(panel.split) for panel in panels}
    legends = []
    for index, (axes, panel) in enumerate(zip(grid, panels, strict=False)):
        legends.append(_draw(axes, panel, metric, look))
        comparison = panel.comparison
        name = look.names.of(panel.split) or comparison.labels.pairs(panel.split)
        task = comparison.title_without(panel.split) * (len(tasks) > 1)
        axes.set_title(textwrap.fill(f"{task} {name}".strip(), 45), fontsize=10)
        axes.tick_params(labelbottom=True)
        if index % columns:
            axes.set_ylabel("")
    task = tasks.pop() if len(tasks) == 1 else panels[0].comparison.env_id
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
    axes.set_title(look.heading(panel.comparison.title, _description([panel], look), width=75))


def _description(panels: Sequence[Panel], look: Look) -> str:
    bands = {group: band for panel in panels for group, band in panel.bands.items()}
    counts = sorted({len(group.scored) for group in bands}) or [0]
    if counts == [1]:
        return "One seed"
    seeds = f"{counts[0]}" if len(counts) == 1 else f"{counts[0]} to {counts[-1]}"
    text = f"{STATISTICS[look.options.statistic].name.capitalize()} of {seeds} seeds"
    has_bands = any(np.isfinite(band.low).any() for band in bands.values())
    return text + ", with 95% bootstrap band" * (has_bands and not look.options.no_bands)


def _draw(axes: Axes, panel: Panel, metric: str, look: Look) -> dict[str, Any]:
    """Gives the legend's lines by their labels."""
    comparison, options = panel.comparison, look.options
    legend = _draw_curves(axes, panel, look)
    furthest = max((band.points[-1] for band in panel.bands.values()), default=0)
    budget = (comparison.budget or {}).get(comparison.axis, furthest)
    if furthest > 1.05 * budget:
        legend["Scored here"] = axes.axvline(budget, color="0.4", linestyle=":", linewidth=1)
    if metric == RETURN:
        legend |= mark_solved(axes, {g.all_values["env.solved_at"] for g in comparison.groups})
    legend |= mark_lines(axes.axhline, look.lines_for(metric))

    name, window = _METRIC_NAMES.get(metric, metric), comparison.window
    if window.size > 1:
        name += f" (smoothed over {window})"
    elif window.unit == "updates" and metric.startswith(("episode/", "info/")):
        name += " (mean of each batch)"
    axes.set_xlabel(_AXIS_LABELS[comparison.axis] if options.xlabel is None else options.xlabel)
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
    palette, ranked = look.palettes[panel.comparison.env_id], list(panel.bands)
    leaders = sorted(ranked[:_MOST_COLOURED], key=lambda g: [*map(in_any_order, g.values.values())])
    needs_dashes = len({palette.dashes(group.all_values) for group in leaders}) > 1
    labels = look.names.of_rows(leaders, panel.comparison, without=panel.split)
    legend, seen = {}, Counter[Any]()
    for group, label in zip(leaders, labels, strict=True):
        band, colour = panel.bands[group], palette.colour(group.all_values)
        dashes = palette.dashes(group.all_values) if needs_dashes else "-"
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
            zorder=20 - ranked.index(group),
        )
        seen[colour, dashes] += 1
        legend[textwrap.fill(label, 44)] = line
        if not look.options.no_bands:
            axes.fill_between(
                band.points, band.low, band.high, color=colour, alpha=0.15, linewidth=0, zorder=3
            )
    rest = [panel.bands[group] for group in ranked[_MOST_COLOURED:]]
    for band in rest:
        (line,) = axes.plot(band.points, band.middle, color="0.75", linewidth=0.7, zorder=2)
        legend[f"{len(rest)} other setting{'s' * (len(rest) > 1)}"] = line
    return legend
