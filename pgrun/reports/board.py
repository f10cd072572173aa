"""For TensorBoard: each setting's mean return across its seeds, with a band."""

import time
from collections import defaultdict
from collections.abc import Sequence

import numpy as np

from pgrun.reports.history import RETURN, History
from pgrun.reports.options import Options
from pgrun.reports.ranking import compare
from pgrun.store import events
from pgrun.store.files import write_whole, writing
from pgrun.store.run import EVENTS, setting_folder

_TAGS = ("across_seeds/mean", "across_seeds/low", "across_seeds/high")
_OPTIONS = Options(x="steps", statistic="mean")


def write_seed_bands(histories: Sequence[History]) -> None:
    """Into the directory above the seeds, so that TensorBoard lists it under the setting's name."""
    by_folder = defaultdict(list)
    for history in histories:
        by_folder[setting_folder(history.run.path)].append(history)
    layout = events.margin_chart("Return across seeds, with 95% band", *_TAGS)
    for folder, seeds in by_folder.items():
        if len(seeds) < 2:
            continue
        groups = [group for comparison in compare(seeds, _OPTIONS) for group in comparison.groups]
        band = groups[0].band(RETURN, "steps", smoother=History.recent_mean)
        if len(groups) > 1 or not band:
            continue
        values = np.array(
            [band.middle, *np.where(np.isnan(band.low), band.middle, [band.low, band.high])]
        )
        content = (
            events.opening(0)
            + layout
            + events.scalars(_TAGS, band.points.astype(np.int64), values.T, time.time())
        )
        with writing(folder):
            for stale in folder.glob(f"{EVENTS}.*.seeds"):
                stale.unlink()
        layout = b""  # TensorBoard merges the layouts of all runs, so one is enough
        # A new name each time, since a running TensorBoard never rereads a file.
        write_whole(folder / f"{EVENTS}.{time.time_ns()}.seeds", content)
