"""What ends a sweep: its ranked table, its figure, and bands across seeds for TensorBoard."""

import time
from collections.abc import Sequence
from pathlib import Path

import numpy as np

from pgrun.reports.history import RETURN, History
from pgrun.reports.options import Options
from pgrun.reports.scoring import band_of, rank_training
from pgrun.reports.tables import results_csv, terminal_text
from pgrun.store import events
from pgrun.store.directory import find_runs
from pgrun.store.files import write_whole, writing
from pgrun.store.results import write_result
from pgrun.store.run import EVENTS, Run, setting_folder
from pgrun.text import grouped, shown_path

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


def advice_on_choosing(root: Path) -> str:
    """Which of the runs under `root` to name, for a command that takes only one."""
    runs = find_runs(root)
    rankings = rank_training([History(run) for run in runs], Options())
    winners = [(ranking, shown_path(path)) for ranking in rankings if (path := ranking.best_run())]
    if len(winners) == 1:
        return f"Name one. The best is {winners[0][1]}"
    if winners:
        ranking, best = winners[0]
        return f"Name one. On {ranking.title()} at {ranking.scored_at}, the best is {best}"
    seeds = (row.best_seed() for ranking in rankings for row in ranking.rows)
    example = next(filter(None, seeds), runs[0])
    return f"They cannot be ranked, so name one, such as {shown_path(example.path)}"
