"""Figures, drawn without pyplot: it is slow to import, and its state belongs to the caller."""

import contextlib
import dataclasses
import io
import textwrap
import warnings
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any

import matplotlib as mpl
import numpy as np
from matplotlib.axes import Axes
from matplotlib.figure import Figure as PlainFigure
from matplotlib.lines import Line2D

from pgrun.reports.cohorts import experiment_values
from pgrun.reports.history import RETURN, History, Window
from pgrun.reports.labels import Labels
from pgrun.reports.options import Options
from pgrun.reports.palette import COLOURS, DASHES, Palette
from pgrun.reports.panels import Names
from pgrun.reports.ranking import Comparison
from pgrun.reports.seed_group import SeedGroup
from pgrun.reports.statistics import STATISTICS
from pgrun.store.results import write_result
from pgrun.store.run import Run
from pgrun.text import number, spelled

_MOST_RAW_POINTS, _MOST_CELLS_A_SIDE = 20_000, 16
_METHODS = {"natural": "Natural gradient", "clipped": "Clipped updates"}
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
    "text.usetex": False,
    "axes.formatter.use_mathtext": False,
    "legend.handlelength": 2.6,  # long enough to show the dashes
    "figure.constrained_layout.use": True,
}


@contextlib.contextmanager
def styled() -> Iterator[None]:
    with mpl.rc_context(_STYLE), warnings.catch_warnings():
        warnings.filterwarnings("ignore", message="Glyph .* missing")
        yield


class Figure(PlainFigure):
    def _repr_png_(self) -> bytes:
        """For a notebook, which shows plain figures only once pyplot has been used."""
        with styled():
            return rendered(self, "png")


def rendered(figure: PlainFigure, kind: str) -> bytes:
    content = io.BytesIO()
    figure.savefig(content, format=kind, dpi=150)
    return content.getvalue()


@dataclasses.dataclass(frozen=True)
class Look:
    """What the figures of one report have in common."""

    options: Options
    palettes: Mapping[str, Palette]  # by env.id
    names: Names
    metrics: Sequence[str]

    def heading(self, task: str, description: str, width: int = 90) -> str:
        title = self.options.title
        lines = [task, description] if title is None else [title, f"{task}. {description}"]
        return "\n".join(textwrap.fill(line, width) for line in lines if line)

    def lines_for(self, metric: str) -> Sequence[tuple[str, float]]:
        """A level means something for only one metric: the return, or else the first."""
        lined = RETURN if RETURN in self.metrics else self.metrics[0]
        return self.options.line if metric == lined else ()


def mark_solved(axes: Axes, marks: set[float | None]) -> dict[str, Any]:
    if len(marks) != 1 or (mark := marks.pop()) is None:
        return {}
    label = f"Solved ({mark:g})"
    return {label: axes.axhline(mark, color="0.55", linestyle="--", linewidth=1, label=label)}


def mark_lines(draw: Callable[..., Any], lines: Sequence[tuple[str, float]]) -> dict[str, Any]:
    """The user's reference levels, by their labels. `draw` is an axhline or an axvline."""
    return {
        textwrap.fill(f"{name} ({level:g})" if name else f"{level:g}", 44): draw(
            level, color="0.15", linestyle=DASHES[-1 - index % len(DASHES)], linewidth=1, zorder=30
        )
        for index, (name, level) in enumerate(lines)
    }


def draw_run(run: Run) -> None:
    history, settings = History(run), run.settings
    curve, values = history.returns, experiment_values(settings)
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
            history.centred_mean(curve, Window(), "episodes", curve.episodes[shown]),
            color=COLOURS[0],
            linewidth=2,
            label=f"Smoothed over {Window()}",
        )
        mark_solved(axes, {settings.env.solved_at})
        axes.set(xlabel="Episode", ylabel="Return", xlim=(0, None))
        labels = Labels([values])
        keys = [k for k in ("returns", "baseline", "gamma", "lr") if k not in settings.unused]
        recipe = labels.pairs({key: values[key] for key in keys})
        method = _METHODS.get(settings.update, "REINFORCE")
        task = textwrap.fill(f"{method} on {labels.task(values)}, seed {settings.seed}", 72)
        axes.set_title(f"{task}\n{recipe}")
        figure.legend(loc="outside lower center", ncols=3, markerscale=3)
        write_result(run.path / "returns.png", rendered(figure, "png"))


def ranking_figure(comparison: Comparison, look: Look) -> Figure:
    groups = [group for group in comparison.groups if len(group.scores)][:100]
    labels = [textwrap.fill(label, 70) for label in look.names.of_rows(groups, comparison)]
    row_height = 0.1 + 0.14 * max((len(label.splitlines()) for label in labels), default=1)
    figure = Figure((10, 1.8 + row_height * len(groups)))
    axes, rows = figure.subplots(), np.arange(len(groups))
    colours = [look.palettes[comparison.env_id].colour(group.all_values) for group in groups]
    scores = [group.scores for group in groups]
    seed_rows = rows.repeat([len(values) for values in scores])
    (seeds,) = axes.plot(np.concatenate([[], *scores]), seed_rows, "|", color="0.6")
    lows, highs = [g.low for g in groups], [g.high for g in groups]
    axes.hlines(rows, lows, highs, colors=colours or None, linewidth=2, zorder=3)
    axes.scatter([group.score for group in groups], rows, color=colours or None, zorder=4)
    axes.set_yticks(rows, labels, fontsize=8)
    axes.set(ylim=(len(groups) - 0.4, -0.6), xlabel=f"Return at {comparison.scored_at}")
    heading = look.heading(comparison.title, f"Each seed scores {comparison.measure}")
    figure.suptitle(heading, x=0.01, ha="left", fontsize=11)

    statistic = STATISTICS[comparison.statistic].name.capitalize()
    statistic += ", with 95% interval" * bool(np.isfinite(lows).any())
    legend = {"One seed": seeds, statistic: Line2D([], [], color="0.3", marker="o")}
    legend |= mark_lines(axes.axvline, look.lines_for(RETURN))
    figure.legend(legend.values(), legend.keys(), loc="outside lower center", ncols=4)
    return figure


def heat_map(comparison: Comparison, look: Look) -> Figure | None:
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
    measure = f"Return at {comparison.scored_at}, {STATISTICS[comparison.statistic].name}"
    measure += f", at the best {', '.join(others)}" * bool(others)
    axes.set_title(look.heading(comparison.title, measure, width=70))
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
