"""How a training command ends: the result, the figure, and where to look next."""

import dataclasses
import shlex
import sys
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from pgrun.config.schema import RECENT_EPISODES, to_dict
from pgrun.store.run import Run, Summary
from pgrun.text import number, say, shown_path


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


def conclude(root: Path, runs: Sequence[Run]) -> list[RunResult]:
    summaries = [run.read_summary() for run in runs]
    # Every file is written before anything is printed, so that a closed pipe loses nothing.
    if len(runs) == 1:
        text = _sum_up_one(runs[0], summaries[0])
    else:
        from pgrun.analysis.report.command import sum_up

        text = sum_up(root, runs, plot=runs[0].settings.plot) + "\n"

    results = [
        RunResult(
            run.path, s.status, s.seed, s.episodes, s.steps, s.final_return, s.seconds, s.error,
            to_dict(run.settings),
        )
        for run, s in zip(runs, summaries, strict=True)
    ]  # fmt: skip
    say(f"{text}Directory    {shown_path(root)}")
    say(f"Curves       tensorboard --logdir {shlex.quote(shown_path(root))}")
    for result in results:
        if result.status != "finished":
            reason = result.error or "It did not finish; pgrun resume continues it."
            print(f"FAILED {shown_path(result.directory)}: {reason}", file=sys.stderr)
    return results


def _sum_up_one(run: Run, summary: Summary) -> str:
    if summary.final_return is None:
        return ""
    if run.settings.plot:
        from pgrun.analysis.report.figures import draw_run

        draw_run(run)
    mark = run.settings.env.solved_at
    is_solved = (
        mark is not None and summary.episodes >= RECENT_EPISODES and summary.final_return >= mark
    )
    return (
        f"Result       final_return {number(summary.final_return)}{' (solved)' * is_solved} after "
        f"{summary.episodes:,} episodes, {summary.steps:,} steps, {summary.seconds:.1f} s of training\n"
    )
