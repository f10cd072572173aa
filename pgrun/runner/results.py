"""How a training command ends: the result or the ranked table, the figure, and where to look next."""

import dataclasses
import functools
import os
import time
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np
from msgspec import to_builtins

from pgrun.config.schema import to_dict
from pgrun.messages import announce, to_stderr
from pgrun.reports.history import RETURN, History
from pgrun.reports.options import Options
from pgrun.reports.scoring import band_of, rank_training
from pgrun.reports.tables import results_csv, terminal_text
from pgrun.runner.painter import Painter, paint_here
from pgrun.store import events
from pgrun.store.directory import existing
from pgrun.store.files import write_whole, writing
from pgrun.store.results import write_result
from pgrun.store.run import EPISODES, EVENTS, UPDATES, Run, setting_folder
from pgrun.store.tables import COUNTS, Table, read_table
from pgrun.text import counted, for_shell, grouped, number, shown_path, titled


@dataclasses.dataclass(frozen=True)
class RunResult:
    directory: Path
    status: str
    seed: int
    episodes: int
    steps: int
    final_return: float | None
    seconds: float
    error: str | None
    config: dict[str, Any] = dataclasses.field(repr=False)
    swept: dict[str, Any] = dataclasses.field(default_factory=dict)  # its value of each swept key
    first_return: float | None = None
    warnings: list[dict[str, str]] = dataclasses.field(default_factory=list)

    def __fspath__(self) -> str:
        """So that it will do wherever its directory would."""
        return str(self.directory)

    @functools.cached_property
    def episode_log(self) -> Table:
        """The columns of episodes.csv."""
        return self._log(EPISODES)

    @functools.cached_property
    def update_log(self) -> Table:
        """The columns of updates.csv."""
        return self._log(UPDATES)

    def _log(self, name: str) -> Table:
        table = read_table(existing(self.directory) / name, is_complete=self.status == "finished")
        return {
            key: column.astype(int if key in COUNTS else float) for key, column in table.items()
        }


def conclude(
    root: Path, runs: Sequence[Run], undone: Mapping[Path, str] = {}, paint: Painter = paint_here
) -> list[RunResult]:
    """`undone` says why some runs' further training came to nothing."""
    results = [_result(run, undone.get(run.path)) for run in runs]
    # Every file is written before anything is printed, so that a closed pipe loses nothing.
    text = _sum_up_one(runs[0], paint) if len(runs) == 1 else f"{sum_up(root, runs)}\n"
    announce(f"{text}{_warnings(root, results)}Directory    {shown_path(root)}")
    announce(f"Curves       tensorboard --logdir {for_shell(shown_path(root))}")
    for result in results:
        if result.status != "finished":
            reason = result.error or "It did not finish; pgrun resume continues it."
            to_stderr(f"FAILED {shown_path(result.directory)}: {reason}")
    return results


def _result(run: Run, error: str | None) -> RunResult:
    summary = run.read_summary()
    return RunResult(
        run.path, "failed" if error else summary.status, summary.seed, summary.episodes, summary.steps,
        summary.final_return, summary.seconds, error or summary.error, to_dict(run.settings),
        dict(run.record.swept), summary.first_return, to_builtins(summary.warnings),
    )  # fmt: skip


def _warnings(root: Path, results: Sequence[RunResult]) -> str:
    """Each kind once, in the words of the first run that has it."""
    found, lines = [(result, one) for result in results for one in result.warnings], []
    for (example, warning), *others in grouped(found, lambda pair: pair[1]["kind"]):
        name = os.path.relpath(example.directory, root)
        count = f"{len(others) + 1} of {len(results)} runs, such as {name}: " * (len(results) > 1)
        lines.append(titled("Warning", count + warning["text"]) + "\n")
    return "".join(lines)


def _sum_up_one(run: Run, paint: Painter) -> str:
    if (summary := run.read_summary()).final_return is None:
        return ""
    if run.settings.plot and (picture := paint(run)):
        write_result(run.path / "returns.png", picture)
    solved = " (solved)" if summary.has_reached(run.settings.env.solved_at) else ""
    return (
        f"Result       final_return {number(summary.final_return)}{solved} after "
        f"{summary.episodes:,} episodes, {summary.steps:,} steps, {summary.seconds:.1f} s of training\n"
        f"Score        the mean return of the last {counted(summary.scored_episodes or 100, 'episode')}\n"
        f"Learning     from {number(summary.first_return)} to {number(summary.final_return)} in "
        f"{counted(summary.updates, 'update')}\n"
    )


_TAGS = ("across_seeds/mean", "across_seeds/low", "across_seeds/high")


def sum_up(root: Path, runs: Sequence[Run]) -> str:
    """Write a sweep's results, and give the text to print."""
    histories = [History(run) for run in runs]
    rankings = rank_training(histories, Options())
    write_result(root / "results.csv", results_csv(rankings))
    if runs[0].settings.plot:
        from pgrun.reports.curves import returns_picture  # which needs Matplotlib

        write_result(root / "returns.png", returns_picture(rankings))
    _write_seed_bands(histories)
    return "".join(map(terminal_text, rankings))


def _write_seed_bands(histories: Sequence[History]) -> None:
    """Into the directory above the seeds, so that TensorBoard lists it under the setting's name."""
    layout = events.margin_chart("Return across seeds, with 95% band", *_TAGS)
    for seeds in grouped(histories, lambda history: setting_folder(history.run.path)):
        if len(seeds) < 2:
            continue
        ranking, *others = rank_training(seeds, Options(x="steps", statistic="mean"))
        curve = band_of(ranking, ranking.rows[0], RETURN, smoother=History.recent_mean)
        if others or len(ranking.rows) > 1 or not curve:
            continue
        edges = np.where(np.isnan(curve.low), curve.middle, [curve.low, curve.high])
        values, folder = np.array([curve.middle, *edges]).T, setting_folder(seeds[0].run.path)
        scalars = events.scalars(_TAGS, curve.points.astype(np.int64), values, time.time())
        with writing(folder):
            for stale in folder.glob(f"{EVENTS}.*.seeds"):
                stale.unlink()
        # A new name each time, since a running TensorBoard never rereads a file.
        write_whole(
            folder / f"{EVENTS}.{time.time_ns()}.seeds", events.opening(0) + layout + scalars
        )
        layout = b""  # TensorBoard merges the layouts of all runs, so one is enough
