"""How a training command ends: the result, the figure, and where to look next."""

import dataclasses
import functools
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

from pgrun.caller import announce, to_stderr
from pgrun.config.schema import to_dict
from pgrun.reports.sweep import sum_up
from pgrun.store.directory import existing
from pgrun.store.run import EPISODES, UPDATES, Run
from pgrun.store.tables import COUNTS, Table, read_table
from pgrun.text import for_shell, number, shown_path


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


def conclude(root: Path, runs: Sequence[Run], undone: Mapping[Path, str] = {}) -> list[RunResult]:
    """`undone` says why some runs' further training came to nothing."""
    results = [_result(run, undone.get(run.path)) for run in runs]
    # Every file is written before anything is printed, so that a closed pipe loses nothing.
    text = _sum_up_one(runs[0]) if len(runs) == 1 else f"{sum_up(root, runs)}\n"
    announce(f"{text}Directory    {shown_path(root)}")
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
        dict(run.record.swept),
    )  # fmt: skip


def _sum_up_one(run: Run) -> str:
    if (summary := run.read_summary()).final_return is None:
        return ""
    if run.settings.plot:
        from pgrun.reports.figures import draw_run  # which needs Matplotlib

        draw_run(run)
    solved = " (solved)" if summary.has_reached(run.settings.env.solved_at) else ""
    return (
        f"Result       final_return {number(summary.final_return)}{solved} after "
        f"{summary.episodes:,} episodes, {summary.steps:,} steps, {summary.seconds:.1f} s of training\n"
    )
