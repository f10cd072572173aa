"""Figures, drawn without pyplot: it is slow to import, and its state belongs to the caller."""

import contextlib
import io
import textwrap
import warnings
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import matplotlib as mpl
import numpy as np
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.ticker import EngFormatter, MaxNLocator

from pgrun.analysis.report.comparison import Comparison
from pgrun.analysis.report.curves import RETURN, History
from pgrun.analysis.report.rows import Panel
from pgrun.analysis.report.seed_group import SeedGroup
from pgrun.config.schema import RECENT_EPISODES
from pgrun.store.results import write_result
from pgrun.store.run import Run
from pgrun.text import number, spelled

# Okabe and Ito's colours, which colour-blind readers can tell apart.
COLOURS = ("#0072B2", "#D55E00", "#009E73", "#CC79A7", "#E69F00", "#56B4E9", "#000000", "#8C6D31")
_MOST_RAW_POINTS, _MOST_CELLS_A_SIDE = 20_000, 16
_AXIS_LABELS = {"episodes": "Episode", "steps": "Environment steps", "updates": "Update"}
_STYLE: Any = {
    "axes.spines.top": False,
    "axes.spines.right": False,
    "axes.grid": True,
    "axes.axisbelow": True,
    "grid.color": "0.92",
    "axes.titlesize": 11,
    "axes.titlelocation": "left",
    "legend.frameon": False,
    "legend.fontsize": 9,
    "text.parse_math": False,  # a $ in a user's setting is a $
    "figure.constrained_layout.use": True,
}


@contextlib.contextmanager
def styled() -> Iterator[None]:
    with mpl.rc_context(_STYLE), warnings.catch_warnings():
        warnings.filterwarnings("ignore", message="Glyph .* missing")
        yield


def rendered(figure: Figure, kind: str) -> bytes:
    content = io.BytesIO()
    figure.savefig(content, format=kind, dpi=150)
    return content.getvalue()


def _label(group: SeedGroup) -> str:
    return textwrap.fill(group.label, 44, max_lines=4, placeholder=" …")


def _mark_solved(axes: Axes, marks: set[float | None]) -> None:
    if len(marks) == 1 and (mark := marks.pop()) is not None:
        axes.axhline(mark, color="0.4", linestyle="--", linewidth=1, label=f"Solved ({mark:g})")


def draw_run(run: Run) -> None:
    curve, settings = History(run).returns, run.settings
    if not len(curve.values):
        return  # the log is gone, so an earlier figure is all there is
    shown = slice(None, None, max(len(curve.values) // _MOST_RAW_POINTS, 1))
    with styled():
        figure = Figure((7, 4.4))
        axes = figure.subplots()
        axes.plot(
            curve.episodes[shown],
            curve.values[shown],
            ".",
            color=COLOURS[5],
            markersize=2.5,
            alpha=0.5,
            label="Each episode",
        )
        axes.plot(
            curve.episodes[shown],
            curve.smoothed[shown],
            color=COLOURS[0],
            linewidth=2,
            label=f"Mean of the last {RECENT_EPISODES}",
        )
        _mark_solved(axes, {settings.env.solved_at})
        axes.set(xlabel="Episode", ylabel="Return", xlim=(0, None))
        baseline = settings.baseline.target or settings.baseline.name
        axes.set_title(
            f"REINFORCE on {settings.env.id}, seed {settings.seed}\n"
            f"returns={settings.returns}  baseline={baseline}  gamma={settings.gamma:g}  lr={settings.lr:g}"
        )
        figure.legend(loc="outside lower center", ncols=3, markerscale=3)
        write_result(run.path / "returns.png", rendered(figure, "png"))


def curves_figure(panels: Sequence[Panel], metric: str) -> Figure:
    """A panel for each comparison, from its bands by rank. Only the leaders get colours and labels."""
    figure = Figure((10, 4.8 * len(panels)))
    for axes, (comparison, bands) in zip(
        figure.subplots(len(panels), squeeze=False)[:, 0], panels, strict=True
    ):
        rest = f"{sum(rank >= len(COLOURS) for rank in bands)} other settings"
        for rank, band in bands.items():
            if rank < len(COLOURS):
                is_numbered = comparison.is_ranked and len(bands) > 1
                label = f"{rank + 1}. " * is_numbered + _label(comparison.groups[rank])
                axes.plot(
                    band.points, band.middle, color=COLOURS[rank], label=label, zorder=20 - rank
                )
                axes.fill_between(
                    band.points,
                    band.low,
                    band.high,
                    color=COLOURS[rank],
                    alpha=0.15,
                    linewidth=0,
                    zorder=3,
                )
            else:
                axes.plot(
                    band.points, band.middle, color="0.75", linewidth=0.7, label=rest, zorder=2
                )
                rest = "_already listed"
        histories = [history for group in comparison.groups for history in group.scored]
        furthest = max((band.points[-1] for band in bands.values()), default=0)
        budget = (comparison.budget or {}).get(comparison.axis, furthest)
        if furthest > 1.05 * budget:
            axes.axvline(budget, color="0.4", linestyle=":", linewidth=1, label="Scored here")
        if metric == RETURN:
            _mark_solved(axes, {history.run.settings.env.solved_at for history in histories})
        counts = sorted({len(comparison.groups[rank].scored) for rank in bands}) or [0]
        seeds = f"{counts[0]}" if len(counts) == 1 else f"{counts[0]} to {counts[-1]}"
        has_bands = any(np.isfinite(band.low).any() for band in bands.values())
        axes.set_title(
            f"{textwrap.fill(comparison.title, 70)}: interquartile mean of {seeds} seed{'s' * (seeds != '1')}"
            + (", with 95% bootstrap band" if has_bands else " (too few for a band)")
        )
        name = "Return" if metric == RETURN else metric
        axes.set(xlabel=_AXIS_LABELS[comparison.axis], xlim=(0, None))
        axes.set_ylabel(f"{name} (mean over the last {RECENT_EPISODES} episodes)")
        if furthest >= 100_000:
            axes.xaxis.set_major_formatter(EngFormatter(sep=""))
        axes.xaxis.set_major_locator(MaxNLocator("auto", steps=[1, 2, 5, 10], integer=True))
        if bands:
            axes.legend(loc="upper left", bbox_to_anchor=(1.01, 1))
    return figure


def ranking_figure(comparison: Comparison) -> Figure:
    groups = [group for group in comparison.groups if len(group.scores)][:100]
    labels = [textwrap.shorten(group.label, 80, placeholder=" …") for group in groups]
    figure = Figure((10, 1.3 + 0.24 * len(groups)))
    axes, rows = figure.subplots(), np.arange(len(groups))
    scores = [group.scores for group in groups]
    seed_rows = rows.repeat([len(values) for values in scores])
    axes.plot(np.concatenate([[], *scores]), seed_rows, "|", color="0.6", label="One seed")
    axes.hlines(
        rows,
        [s.low for s in groups],
        [s.high for s in groups],
        color=COLOURS[0],
        linewidth=2,
        zorder=3,
    )
    axes.plot(
        [s.score for s in groups],
        rows,
        "o",
        color=COLOURS[0],
        label="Interquartile mean, with 95% interval",
    )
    axes.set_yticks(rows, labels, fontsize=8)
    axes.set(
        ylim=(len(groups) - 0.4, -0.6),
        xlabel=f"Return at {comparison.scored_at}",
    )
    figure.legend(loc="outside upper right", ncols=2)
    return figure


def heat_map(comparison: Comparison) -> Figure | None:
    """Over the two varied numbers with the most values. Each cell is the best setting in it."""
    groups = [group for group in comparison.all_groups if len(group.scores)]
    levels = {
        key: sorted({group.values[key] for group in groups})
        for key in comparison.varied
        if all(type(group.values[key]) in (int, float) for group in groups)
    }
    keys = sorted(
        (key for key in levels if len(levels[key]) > 1), key=lambda key: -len(levels[key])
    )[:2]
    if len(keys) < 2 or not comparison.is_ranked:
        return None
    figure = Figure((8, 5))
    axes = figure.subplots()
    if len(levels[keys[0]]) > _MOST_CELLS_A_SIDE:
        image = _scatter(axes, groups, keys)
    else:
        image = _cells(axes, groups, {key: levels[key] for key in keys})
    others = [key for key in comparison.varied if key not in keys]
    title = f"Return at {comparison.scored_at}, interquartile mean"
    axes.set_title(textwrap.fill(title + f", at the best {', '.join(others)}" * bool(others), 70))
    axes.set(xlabel=keys[0], ylabel=keys[1])
    figure.colorbar(image)
    return figure


def _cells(axes: Axes, groups: Sequence[SeedGroup], levels: Mapping[str, list[float]]) -> Any:
    (across, columns), (up, rows) = levels.items()
    grid = np.full((len(rows), len(columns)), np.nan)
    for group in reversed(groups):
        grid[rows.index(group.values[up]), columns.index(group.values[across])] = group.score
    image = axes.imshow(grid, origin="lower", aspect="auto")
    for (row, column), score in np.ndenumerate(grid):
        colour = (
            "white"
            if score < np.nanmin(grid) + 0.55 * (np.nanmax(grid) - np.nanmin(grid))
            else "black"
        )
        axes.text(column, row, number(score), ha="center", va="center", color=colour, fontsize=8)
    axes.set_xticks(range(len(columns)), map(spelled, columns), rotation=45 * (len(columns) > 8))
    axes.set_yticks(range(len(rows)), map(spelled, rows))
    axes.grid(False)
    return image


def _scatter(axes: Axes, groups: Sequence[SeedGroup], keys: Sequence[str]) -> Any:
    """For a tuner's trials, which lie on no grid."""
    across, up = ([group.values[key] for group in reversed(groups)] for key in keys)
    for values, set_scale in ((across, axes.set_xscale), (up, axes.set_yscale)):
        if min(values) > 0 and max(values) > 20 * min(values):
            set_scale("log")
    for axis in (axes.xaxis, axes.yaxis):
        if axis.get_scale() == "log":  # its usual labels are maths text, which is switched off
            axis.set_major_formatter("{x:g}")
            axis.set_minor_formatter("")
    return axes.scatter(across, up, c=[group.score for group in reversed(groups)], s=60)
