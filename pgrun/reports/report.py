"""A finished report: its tables and figures, as text, as a page and as files."""

import dataclasses
import hashlib
import os
import re
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from matplotlib.figure import Figure

from pgrun.errors import UsageError, suggest
from pgrun.reports import figures, page
from pgrun.reports.curve_figure import curves_figure
from pgrun.reports.history import EPISODE_METRICS, RETURN, History
from pgrun.reports.options import Options, command_line
from pgrun.reports.palette import palettes, whole_sweeps
from pgrun.reports.panels import Names, split_panels, whole_panel
from pgrun.reports.ranking import Comparison, compare
from pgrun.reports.selection import full_key, selected
from pgrun.reports.tables import curves_csv, result_records, results_csv, terminal_text
from pgrun.store.directory import find_runs, recorded_commands
from pgrun.store.files import writing
from pgrun.store.results import write_result
from pgrun.text import shown_path, typed_path


class Report:
    """`rows` holds the table, as results.csv does. `figures` holds each figure by its file's name."""

    def __init__(self, roots: Sequence[Path], options: Options) -> None:
        runs = list({run.path: run for root in roots for run in find_runs(root)}.values())
        experiments = whole_sweeps(runs)
        keys = {key for values in experiments for key in values}
        where = [(full_key("--where", key, {*keys, "seed"}), value) for key, value in options.where]
        histories = [History(run) for run in selected(runs, where)]
        _refuse_if_unreadable(histories)
        split = options.split and full_key("--split", options.split, keys)
        colour_keys = [full_key("--colour", key, keys) for key in options.colour]
        # Scored first, so that an updates.csv which only the curves need cannot cost a run its score.
        self._comparisons = compare(histories, dataclasses.replace(options, where=where))
        metrics = list(dict.fromkeys(_known_metric(name, histories) for name in options.metric))
        look = figures.Look(
            options, palettes(experiments, colour_keys), Names(options, experiments), metrics
        )

        self.rows: list[dict[str, Any]] = result_records(self._comparisons)
        self.figures: dict[str, Figure] = {}
        self._tables = {"results.csv": results_csv(self._comparisons)}
        self._sections = [page.Section(comparison, [], []) for comparison in self._comparisons]
        self._title = options.title
        self._commands = [
            *recorded_commands(history.run.path for history in histories),
            command_line([shown_path(root) for root in roots], options),
        ]
        with figures.styled():
            for metric in metrics:
                self._draw_curves(metric, split, look)
            for section in self._sections:
                if (comparison := section.comparison).has_episodes:
                    self._add("ranking", comparison, figures.ranking_figure(comparison, look))
                if heat_map := figures.heat_map(comparison, look):
                    self._add("heat_map", comparison, heat_map)

    def _draw_curves(self, metric: str, split: str | None, look: figures.Look) -> None:
        panels = [whole_panel(c, metric, look.options.at) for c in self._comparisons]
        suffix = _file_suffix(metric)
        self._tables[f"curves{suffix}.csv"] = curves_csv(panels, metric)
        for own in split_panels([panel for panel in panels if panel.bands], split):
            first = min((panel.comparison for panel in own), key=self._comparisons.index)
            self._add("curves", first, curves_figure(own, metric, look), suffix)

    def _add(self, kind: str, comparison: Comparison, figure: Figure, suffix: str = "") -> None:
        index = self._comparisons.index(comparison)
        name = kind + f"_{index + 1}" * bool(index) + suffix
        self.figures[name] = figure
        section = self._sections[index]
        pictures = section.curves if kind == "curves" else section.scores
        pictures.append(page.Picture(name, figures.rendered(figure, "png")))
        figure.set_layout_engine("none")  # keep the layout just worked out

    def save(self, directory: str | os.PathLike[str]) -> Path:
        """Write the page, the tables and the figures. Gives the page's path."""
        files = dict(self._tables)
        with figures.styled():
            for section in self._sections:
                for name, png in (*section.curves, *section.scores):
                    files[f"{name}.png"] = png
                    files[f"{name}.pdf"] = figures.rendered(self.figures[name], "pdf")
        with writing(folder := typed_path(directory)):
            folder.mkdir(parents=True, exist_ok=True)
        for name, content in files.items():
            write_result(folder / name, content)
        html = page.whole_page(self._sections, self._commands, self._title)
        return write_result(folder / "report.html", html.encode(errors="replace"))

    def __repr__(self) -> str:
        return "".join(map(terminal_text, self._comparisons)).strip("\n")

    def _repr_html_(self) -> str:
        return page.notebook_cell(self._sections, self._commands)


def _file_suffix(metric: str) -> str:
    """A metric may have any name. Where its file's name cannot show it exactly, a hash is added."""
    if metric == RETURN:
        return ""
    suffix = "_" + re.sub(r"\W", "_", metric, flags=re.ASCII)[:60]
    is_plain = re.fullmatch(r"[a-z]+/[a-z0-9_]{1,50}", metric)
    return suffix if is_plain else f"{suffix}-{hashlib.sha256(metric.encode()).hexdigest()[:6]}"


def _refuse_if_unreadable(histories: Sequence[History]) -> None:
    if all(history.problem for history in histories):
        raise UsageError(histories[0].problem)


def _known_metric(name: str, histories: Sequence[History]) -> str:
    """The full tag. Its last part, or its column in episodes.csv, will do as well."""
    known: dict[str, str] = {column: tag for tag, column in EPISODE_METRICS.items()}
    known |= {alias: tag for tag in EPISODE_METRICS for alias in (tag, tag.partition("/")[2])}
    for tags_of in (History.info_metrics, History.update_metrics):  # the second reads a file
        for history in histories:
            if name in known:
                return known[name]
            tags = tags_of(history)
            known = {alias: tag for tag in tags for alias in (tag, tag.partition("/")[2])} | known
    if name not in known:
        _refuse_if_unreadable(histories)
        raise UsageError(f"These runs log no metric {name}. {suggest(name, set(known.values()))}")
    return known[name]
