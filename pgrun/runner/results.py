"""How a training command ends: the result, the figure, and where to look next."""

import dataclasses
import functools
import sys
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

from pgrun.caller import announce
from pgrun.config.schema import to_dict
from pgrun.store.directory import existing
from pgrun.store.run import EPISODES, UPDATES, Run, Summary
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


def conclude(
    root: Path, runs: Sequence[Run], swept: Mapping[Path, dict[str, Any]] | None = None
) -> list[RunResult]:
    summaries = [run.read_summary() for run in runs]
    # Every file is written before anything is printed, so that a closed pipe loses nothing.
    if len(runs) == 1:
        text = _sum_up_one(runs[0], summaries[0])
    else:
        from pgrun.reports.sweep import sum_up

        text = sum_up(root, runs, plot=runs[0].settings.plot) + "\n"

    results = [
        RunResult(
            run.path, s.status, s.seed, s.episodes, s.steps, s.final_return, s.seconds, s.error,
            to_dict(run.settings), dict((swept or {}).get(run.path, {})),
        )
        for run, s in zip(runs, summaries, strict=True)
    ]  # fmt: skip
    announce(f"{text}Directory    {shown_path(root)}")
    announce(f"Curves       tensorboard --logdir {for_shell(shown_path(root))}")
    for result in results:
        if result.status != "finished":
            reason = result.error or "It did not finish; pgrun resume continues it."
            print(f"FAILED {shown_path(result.directory)}: {reason}", file=sys.stderr)
    return results


def _sum_up_one(run: Run, summary: Summary) -> str:
    if summary.final_return is None:
        return ""
    if run.settings.plot:
        from pgrun.reports.figures import draw_run

        draw_run(run)
    is_solved = summary.has_reached(run.settings.env.solved_at)
    return (
        f"Result       final_return {number(summary.final_return)}{' (solved)' * is_solved} after "
        f"{summary.episodes:,} episodes, {summary.steps:,} steps, {summary.seconds:.1f} s of training\n"
    )
