"""Colours, and the figures but for curves. pyplot is slow to import, and its state is the caller's."""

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

from pgrun.config.schema import BATCH_SIZES, BUDGETS, TASK_KEYS, UNUSED
from pgrun.config.trees import Values
from pgrun.messages import UsageError
from pgrun.reports.history import LENGTH, RETURN, History, Window
from pgrun.reports.labels import Labels, in_any_order, varied_keys
from pgrun.reports.options import Names, Options
from pgrun.reports.ranking import SCORE, Ranking, Row, choices_of, values_of
from pgrun.reports.statistics import STATISTICS
from pgrun.store.run import CONFIG, Run, read_run
from pgrun.text import counted, grouped, number, spelled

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
    distinct = {run.configuration: run for run in (*runs, *others)}
    return [run.settings.identity() | choices_of(run) for run in distinct.values()]


def palettes(
    configurations: Sequence[Values], colour_keys: Sequence[str] = ()
) -> dict[str, Palette]:
    """One for each `env.id`, since each has a recipe of its own."""
    by_env = grouped(configurations, lambda values: values["env.id"])
    return {own[0]["env.id"]: Palette(own, colour_keys) for own in by_env}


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


def load_fonts() -> None:
    """And all else that only the first figure has to wait for."""
    with styled():
        (figure := Figure((1, 1))).subplots().set_title("Return")
        rendered(figure, "png")


def run_picture(run: Run) -> bytes | None:
    history, settings, values = History(run), run.settings, run.settings.identity()
    if not len((curve := history.returns).values):
        return None  # the log is gone, so an earlier figure is all there is
    shown = slice(None, None, max(len(curve.values) // _MOST_RAW_POINTS, 1))
    episodes, returns = curve.episodes[shown], curve.values[shown]
    smoothed = history.centred_mean(curve, Window(), "episodes", episodes)
    window = counted(int(history.scored_episodes(np.array(len(curve.values)))), "episode")
    # Working out a layout would double the time to draw.
    with styled(), mpl.rc_context({"figure.constrained_layout.use": False}):
        figure = Figure((7, 5.2))
        margins = {"left": 0.12, "right": 0.97, "bottom": 0.19, "hspace": 0.08}
        axes, below = figure.subplots(2, sharex=True, height_ratios=[4, 1], gridspec_kw=margins)
        lengths = history.centred_mean(history.curve(LENGTH), Window(), "episodes", episodes)
        below.plot(episodes, lengths, color=COLOURS[0])
        below.set(
            xlabel="Episode", ylabel="Length", xlim=(0, None), ylim=(0, 1.1 * np.nanmax(lengths))
        )
        axes.plot(episodes, returns, ".", color=COLOURS[5], ms=2.5, alpha=0.5, label="Each episode")
        axes.plot(episodes, smoothed, color=COLOURS[0], lw=2, label=f"Smoothed over {window}")
        mark_solved(axes, {settings.env.solved_at})
        if (first := run.read_summary().first_return) is not None:
            axes.axhline(first, color="0.3", ls=":", lw=1, label=f"At the start ({number(first)})")
        axes.set(ylabel="Return")
        labels = Labels([values])
        keys = [k for k in ("returns", "baseline", "gamma", "lr") if values[k] is not UNUSED]
        recipe = labels.pairs({key: values[key] for key in keys})
        method = _METHODS.get(settings.update, "REINFORCE")
        task = textwrap.fill(f"{method} on {labels.task(values)}, seed {settings.seed}", 72)
        axes.set_title(f"{task}\n{textwrap.fill(recipe, 72)}", y=1)
        figure.subplots_adjust(top=0.94 - 0.035 * axes.get_title("left").count("\n"))
        figure.legend(loc="lower center", ncols=2, markerscale=3)
        return rendered(figure, "png")


def ranking_figure(ranking: Ranking, look: Look) -> Figure:
    rows = [row for row in ranking.rows if len(row.scores)][:100]
    labels = [textwrap.fill(label, 70) for label in look.names.of_rows(rows, ranking)]
    row_height = 0.1 + 0.14 * max((len(label.splitlines()) for label in labels), default=1)
    figure = Figure((10, 1.8 + row_height * len(rows)))
    axes, places = figure.subplots(), np.arange(len(rows))
    colours = [look.palettes[ranking.env_id].colour(values_of(row)) for row in rows]
    scores = [row.scores for row in rows]
    seed_rows = places.repeat([len(values) for values in scores])
    (seeds,) = axes.plot(np.concatenate([[], *scores]), seed_rows, "|", color="0.6")
    lows, highs = [row["low"] for row in rows], [row["high"] for row in rows]
    axes.hlines(places, lows, highs, colors=colours or None, linewidth=2, zorder=3)
    axes.scatter([row[SCORE] for row in rows], places, color=colours or None, zorder=4)
    axes.set_yticks(places, labels, fontsize=8)
    axes.set(ylim=(len(rows) - 0.4, -0.6), xlabel=f"Return at {ranking.scored_at}")
    heading = look.heading(
        ranking.title(), f"Each seed scores the mean of {ranking.scoring.episodes}"
    )
    figure.suptitle(heading, x=0.01, ha="left", fontsize=11)

    statistic = STATISTICS[ranking.statistic].name.capitalize()
    if np.isfinite(lows).any():
        statistic += ", with 95% interval"
    legend = {"One seed": seeds, statistic: Line2D([], [], color="0.3", marker="o")}
    legend |= mark_lines(axes.axvline, look.lines_for(RETURN))
    figure.legend(legend.values(), legend.keys(), loc="outside lower center", ncols=4)
    return figure


def heat_map(ranking: Ranking, look: Look) -> Figure | None:
    """Over the two varied numbers with the most values. Each cell is the best setting in it."""
    rows = [row for row in ranking.all_rows if len(row.scores)]
    levels = {
        key: sorted({row.values[key] for row in rows})
        for key in ranking.columns
        if all(type(row.values.get(key)) in (int, float) for row in rows)
    }
    keys = sorted(
        (key for key in levels if len(levels[key]) > 1), key=lambda key: -len(levels[key])
    )[:2]
    if len(keys) < 2 or not ranking.is_ranked:
        return None
    figure = Figure((8, 5))
    axes = figure.subplots()
    if len(levels[keys[0]]) > _MOST_CELLS_A_SIDE:
        image = _scatter(axes, rows, keys)
    else:
        image = _cells(axes, rows, {key: levels[key] for key in keys})
    others = [key for key in ranking.columns if key not in keys]
    measure = f"Return at {ranking.scored_at}, {STATISTICS[ranking.statistic].name}"
    if others:
        measure += f", at the best {', '.join(others)}"
    axes.set_title(look.heading(ranking.title(), measure, width=70))
    axes.set(xlabel=keys[0], ylabel=keys[1])
    figure.colorbar(image)
    return figure


def _cells(axes: Axes, rows: Sequence[Row], levels: Mapping[str, list[float]]) -> Any:
    (across, xs), (up, ys) = levels.items()
    grid = np.full((len(ys), len(xs)), np.nan)
    for row in reversed(rows):
        grid[ys.index(row.values[up]), xs.index(row.values[across])] = row[SCORE]
    image = axes.imshow(grid, origin="lower", aspect="auto")
    dark_below = np.nanmin(grid) + 0.55 * (np.nanmax(grid) - np.nanmin(grid))
    for (y, x), score in np.ndenumerate(grid):
        colour = "white" if score < dark_below else "black"
        axes.text(x, y, number(score), ha="center", va="center", color=colour, fontsize=8)
    axes.set_xticks(range(len(xs)), map(spelled, xs), rotation=45 if len(xs) > 8 else 0)
    axes.set_yticks(range(len(ys)), map(spelled, ys))
    axes.grid(False)
    return image


def _scatter(axes: Axes, rows: Sequence[Row], keys: Sequence[str]) -> Any:
    """For a tuner's trials, which lie on no grid."""
    across, up = ([row.values[key] for row in reversed(rows)] for key in keys)
    for values, set_scale in ((across, axes.set_xscale), (up, axes.set_yscale)):
        if min(values) > 0 and max(values) > 20 * min(values):
            set_scale("log")
    for axis in (axes.xaxis, axes.yaxis):
        if axis.get_scale() == "log":  # its usual labels are maths text, which is switched off
            axis.set_major_formatter("{x:g}")
            axis.set_minor_formatter("")
    return axes.scatter(across, up, c=[row[SCORE] for row in reversed(rows)], s=60)
