"""What TensorBoard is shown of a run's episodes and updates."""

import itertools
import time
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from pgrun.config.schema import RECENT_EPISODES
from pgrun.store import events
from pgrun.store.checkpoint import Checkpoint

# TensorBoard's charts and its HParams columns go in the order of their tags, capitals first.
_FIRST_TAG = "Return/final_return"


class LogRows(NamedTuple):
    """Some more of a run's episodes, and the updates that they made."""

    returns: np.ndarray
    lengths: np.ndarray
    info: np.ndarray  # [episodes, keys]
    totals: np.ndarray  # [updates, 3]: episodes, steps and updates so far
    tags: list[str]
    metrics: np.ndarray  # [updates, tags]


class BoardRecords:
    """Each record lies at the number of steps played so far."""

    def __init__(self, checkpoint: Checkpoint | None) -> None:
        self._recent = _recent_returns(checkpoint)

    def records(
        self, rows: LogRows, steps: np.ndarray, info: dict[str, np.ndarray], seconds: float
    ) -> bytes:
        """For the rows of the last `seconds`. `steps` holds the total at each episode's end."""
        now, speed = time.time(), rows.lengths.sum() / seconds

        def scalars(tags: Sequence[str], at: np.ndarray, values: np.ndarray) -> bytes:
            return events.scalars(tags, at, values, now - (steps[-1] - at) / speed)

        def without_gaps(tags: Sequence[str], at: np.ndarray, values: np.ndarray) -> bytes:
            missing, parts = np.isnan(values), []
            if (always := ~missing.any(0)).any():
                parts.append(scalars([*itertools.compress(tags, always)], at, values[:, always]))
            for index in np.flatnonzero(~always & ~missing.all(0)).tolist():
                present = ~missing[:, index]
                parts.append(scalars([tags[index]], at[present], values[present, index, None]))
            return b"".join(parts)

        of_episodes = np.array([rows.returns, rows.lengths]).T
        of_updates = np.column_stack([self._recent_means(rows), rows.metrics])
        return b"".join([
            scalars(["episode/return", "episode/length"], steps, of_episodes),
            without_gaps([*info], steps, np.array([*info.values()]).T) if info else b"",
            without_gaps([_FIRST_TAG, *rows.tags], rows.totals[:, 1], of_updates),
            scalars(["speed/steps_per_second"], steps[-1:], np.array([[speed]])),
        ])  # fmt: skip

    def _recent_means(self, rows: LogRows) -> np.ndarray:
        """The mean of the last 100 returns, as it stood after each update."""
        known, episodes = np.concatenate([self._recent, rows.returns]), rows.totals[:, 0]
        ends = episodes - episodes[-1] + len(known)
        starts = np.maximum(ends - RECENT_EPISODES, 0)
        sums = np.concatenate([[0], known.cumsum()])
        self._recent = known[-RECENT_EPISODES:].copy()
        return (sums[ends] - sums[starts]) / (ends - starts)


def _recent_returns(checkpoint: Checkpoint | None) -> np.ndarray:
    """The oldest first. A checkpoint holds them as a ring."""
    if not checkpoint:
        return np.empty(0)
    episodes = checkpoint.counts[0]
    latest = np.arange(max(episodes - RECENT_EPISODES, 0), episodes)
    return checkpoint.tensors["tally/recent"][latest % RECENT_EPISODES]
