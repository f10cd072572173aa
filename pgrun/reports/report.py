"""`pgrun report` and `pgrun.report`: load, group, score and draw; then the text, the page and the files."""

import base64
import dataclasses
import hashlib
import os
import re
from collections.abc import Iterable, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import jinja2
from matplotlib.figure import Figure

from pgrun.messages import UsageError, suggest
from pgrun.reports import figures, tables
from pgrun.reports.curves import curves_csv, curves_figure, split_panels, whole_panel
from pgrun.reports.figures import palettes, whole_sweeps
from pgrun.reports.history import EPISODE_METRICS, RETURN, History
from pgrun.reports.labels import in_full
from pgrun.reports.options import Names, Options, checked_options, command_line, full_key, selected
from pgrun.reports.ranking import Ranking, seeds_of
from pgrun.reports.scoring import rank_training
from pgrun.store.directory import existing, find_runs
from pgrun.store.files import refuse_linked_folder, writing
from pgrun.store.results import write_result
from pgrun.store.run import COMMAND, Run, run_paths
from pgrun.text import grouped, shown_path, typed_path


def report_command(directories: Sequence[str], **typed: Any) -> None:
    options, roots = checked_options(typed), [existing(name) for name in directories]
    report = Report(roots, options)
    if not options.output:
        refuse_linked_folder(roots[0] / "report")
    page = report.save(options.output or roots[0] / "report")
    print(f"\n{report}\n\nReport       {shown_path(page)}")


def report_from_python(runs: Any, **given: Any) -> "Report":
    """`runs` is a result of `pgrun.train` or a directory, or several. Only `output=` writes files."""
    options = checked_options(given)
    report = Report(_directories(runs), options)
    if options.output:
        report.save(options.output)
    return report


def _directories(runs: Any) -> list[Path]:
    if isinstance(runs, str | os.PathLike):
        return [existing(runs)]
    if isinstance(runs, Iterable) and (found := [p for run in runs for p in _directories(run)]):
        return found
    raise UsageError(f"pgrun.report takes what pgrun.train returned, or directories, not {runs!r}.")


class _Picture(NamedTuple):
    ranking: Ranking
    name: str
    png: bytes


class Report:
    """`rows` holds the table, as results.csv does. `figures` holds each figure by its file's name."""

    def __init__(self, roots: Sequence[Path], options: Options) -> None:
        runs = {run.path: run for root in roots for run in find_runs(root)}
        configurations = whole_sweeps(list(runs.values()))
        keys = {key for values in configurations for key in values}
        where = [(full_key("where", key, {*keys, "seed"}), value) for key, value in options.where]
        histories = [History(run) for run in selected(list(runs.values()), where)]
        _refuse_if_unreadable(histories)
        split = options.split and full_key("split", options.split, keys)
        colours = palettes(
            configurations, [full_key("colour", key, keys) for key in options.colour]
        )
        # Scored first, so that an updates.csv which only the curves need cannot cost a run its score.
        self._rankings = rank_training(histories, dataclasses.replace(options, where=where))
        metrics = list(dict.fromkeys(_known_metric(name, histories) for name in options.metric))
        look = figures.Look(options, colours, Names(options, configurations), metrics)

        self.rows: list[dict[str, Any]] = tables.result_records(self._rankings)
        self.figures: dict[str, Figure] = {}
        self._pictures: list[_Picture] = []
        self._tables = {"results.csv": tables.results_csv(self._rankings)}
        self._title = options.title
        self._commands = [
            *_recorded_commands(history.run for history in histories),
            command_line(list(map(shown_path, _fewest_directories(roots, runs))), options),
        ]
        with figures.styled():
            for metric in metrics:
                self._draw_curves(metric, split, look)
            for ranking in self._rankings:
                if tables.has_episodes(ranking):
                    self._add("ranking", ranking, figures.ranking_figure(ranking, look))
                if heat_map := figures.heat_map(ranking, look):
                    self._add("heat_map", ranking, heat_map)

    def _draw_curves(self, metric: str, split: str | None, look: figures.Look) -> None:
        panels = [whole_panel(ranking, metric, look.options.at) for ranking in self._rankings]
        suffix = _file_suffix(metric)
        self._tables[f"curves{suffix}.csv"] = curves_csv(panels, metric)
        for own in split_panels([panel for panel in panels if panel.bands], split):
            first = min((panel.ranking for panel in own), key=self._rankings.index)
            self._add("curves", first, curves_figure(own, metric, look), suffix)

    def _add(self, kind: str, ranking: Ranking, figure: Figure, suffix: str = "") -> None:
        index = self._rankings.index(ranking)
        name = f"{kind}_{index + 1}{suffix}" if index else kind + suffix
        self.figures[name] = figure
        self._pictures.append(_Picture(ranking, name, figures.rendered(figure, "png")))
        figure.set_layout_engine("none")  # keep the layout just worked out

    def save(self, directory: str | os.PathLike[str]) -> Path:
        """Write the page, the tables and the figures. Gives the page's path."""
        files = dict(self._tables)
        with figures.styled():
            for _, name, png in self._pictures:
                files |= {
                    f"{name}.png": png,
                    f"{name}.pdf": figures.rendered(self.figures[name], "pdf"),
                }
        with writing(folder := typed_path(directory)):
            folder.mkdir(parents=True, exist_ok=True)
        for name, content in files.items():
            write_result(folder / name, content)
        return write_result(
            folder / "report.html", self._html(is_page=True).encode(errors="replace")
        )

    def __repr__(self) -> str:
        return "".join(map(tables.terminal_text, self._rankings)).strip("\n")

    def _repr_html_(self) -> str:
        return self._html(is_page=False)

    def _html(self, is_page: bool) -> str:
        """It holds its own pictures, and loads nothing."""
        templates = jinja2.Environment(
            loader=jinja2.PackageLoader("pgrun.reports", ""), autoescape=True, trim_blocks=True
        )
        sections = [
            {
                "ranking": ranking,
                "notes": _notes(ranking),
                "table": tables.cells_of(ranking, ranking.rows, ranking.scoring.metrics),
                "pictures": [
                    (p.name, base64.b64encode(p.png).decode())
                    for p in self._pictures
                    if p.ranking is ranking
                ],
                "settings": [
                    f"{k}={in_full(v)}"
                    for k, v in sorted(ranking.shared.items())
                    if v not in (None, [])
                ],
            }
            for ranking in self._rankings
        ]
        return templates.get_template("page.html").render(
            is_page=is_page,
            title=self._title or "pgrun report",
            commands=self._commands,
            sections=sections,
        )


def _notes(ranking: Ranking) -> list[str]:
    best = [f"Best run: {shown_path(path)}"] if (path := ranking.best_run()) else []
    failed = [seed for seed in seeds_of(ranking.all_rows) if seed.has_failed]
    failures = [f"{shown_path(seed.run.path)} failed: {seed.summary.error}" for seed in failed]
    names = dict.fromkeys(
        (ranking.labels.value(key, value), in_full(value))
        for row in ranking.rows
        for key, value in ranking.shown(row).items()
    )
    abbreviations = [f"{short} stands for {full}" for short, full in names if short != full]
    return [*best, *tables.left_out(ranking), *ranking.notes, *failures, *abbreviations]


def _recorded_commands(runs: Iterable[Run]) -> list[str]:
    paths = [root / COMMAND for root in dict.fromkeys(run.root for run in runs)]
    return [
        p.read_text("utf-8", errors="replace") for p in paths if p.is_file() and not p.is_symlink()
    ]


def _fewest_directories(roots: Sequence[Path], runs: dict[Path, Run]) -> list[Path]:
    """A sweep's directory stands for all its runs, which keeps the report's command short."""
    fewest = []
    for own in grouped(roots, lambda path: runs[path].root if path in runs else path):
        is_whole = own[0] in runs and set(own) == set(run_paths(sweep := runs[own[0]].root))
        fewest += [sweep] if is_whole else own
    return fewest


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
