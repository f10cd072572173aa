"""A run's growing files: episodes.csv, updates.csv and the TensorBoard events."""

import csv
import itertools
import os
import time
from collections.abc import Sequence
from pathlib import Path
from typing import NamedTuple

import numpy as np

from pgrun.config.schema import defining_values
from pgrun.errors import UsageError
from pgrun.store import events
from pgrun.store.checkpoint import Checkpoint
from pgrun.store.files import append, writing
from pgrun.store.links import plain_file, unshare
from pgrun.store.run import EPISODES, EVENTS, UPDATES, Run, Summary, own_events
from pgrun.store.tables import EPISODE_COLUMNS
from pgrun.text import csv_bytes


class LogRows(NamedTuple):
    """Some more of a run's episodes, and the updates that they made."""

    returns: np.ndarray
    lengths: np.ndarray
    totals: np.ndarray  # [updates, 3]: episodes, steps and updates so far
    tags: list[str]
    metrics: np.ndarray  # [updates, tags]


class RunLog:
    """Opening a log cuts away whatever was written after the checkpoint, which will be replayed."""

    def __init__(self, run: Run, checkpoint: Checkpoint | None) -> None:
        self._folder = run.path
        self._episodes, self._steps, _ = checkpoint.counts if checkpoint else (0, 0, 0)
        earlier = own_events(present := os.listdir(run.path))
        self._sizes = dict.fromkeys([EPISODES, UPDATES, *earlier], 0)
        if checkpoint:
            check_logs(run.path, checkpoint)
        for name in self._sizes.keys() & present:
            if facts := plain_file(path := run.path / name):
                size = min(checkpoint.log_sizes.get(name, 0) if checkpoint else 0, facts.st_size)
                with writing(path):
                    unshare(path)
                    os.truncate(path, size)
                self._sizes[name] = size

        # A new file for each sitting, since a running TensorBoard never rereads an old one.
        names = (f"{EVENTS}.{sitting:05}.pgrun" for sitting in itertools.count(len(earlier)))
        self._events = next(name for name in names if name not in earlier)
        settings = defining_values(run.settings)
        self._append(
            self._events, events.opening(self._steps + 1) + events.hyperparameters(settings)
        )
        if not self._sizes[EPISODES]:
            self._append(EPISODES, csv_bytes([EPISODE_COLUMNS]))

    def _append(self, name: str, content: bytes) -> None:
        append(self._folder / name, content)
        self._sizes[name] = self._sizes.get(name, 0) + len(content)

    def append(self, rows: LogRows, seconds: float) -> None:
        """Log what happened in the last `seconds`."""
        returns, lengths, counts, tags, metrics = rows
        numbers, steps = (
            self._episodes + 1 + np.arange(len(returns)),
            self._steps + lengths.cumsum(),
        )
        self._append(EPISODES, _rows("%d,%d,%.12g,%d", [numbers, steps, returns, lengths]))

        columns = dict(zip(tags, metrics.T, strict=True))
        if self._sizes[UPDATES]:  # an earlier release may have begun it, with other columns
            with open(self._folder / UPDATES, encoding="utf-8", newline="") as file:
                begun = next(csv.reader(file))[3:]
            columns = {tag: columns.get(tag, np.full(len(counts), np.nan)) for tag in begun}
        else:
            self._append(UPDATES, csv_bytes([["update", "episode", "steps", *tags]]))
        cells = [counts[:, 2], *counts.T[:2], *columns.values()]
        text = _rows("%d,%d,%d" + ",%.6g" * len(columns), cells)
        self._append(UPDATES, text.replace(b"nan", b""))

        now, speed = time.time(), (steps[-1] - self._steps) / seconds

        def scalars(names: Sequence[str], at: np.ndarray, values: np.ndarray) -> bytes:
            return events.scalars(names, at, values, now - (steps[-1] - at) / speed)

        missing = np.isnan(metrics)
        always = ~missing.any(0)
        parts = [
            scalars(["episode/return", "episode/length"], steps, np.array([returns, lengths]).T),
            scalars(list(itertools.compress(tags, always)), counts[:, 1], metrics[:, always]),
            scalars(["speed/steps_per_second"], steps[-1:], np.array([[speed]])),
        ]
        for index in np.flatnonzero(~always & ~missing.all(0)).tolist():
            rows = ~missing[:, index]
            parts.append(scalars([tags[index]], counts[rows, 1], metrics[rows, index, None]))
        self._append(self._events, b"".join(parts))
        self._episodes, self._steps = int(numbers[-1]), int(steps[-1])

    def write_final_return(self, summary: Summary) -> None:
        """For the HParams table. It follows the checkpoint, so a longer budget later replaces it."""
        steps, values = np.array([summary.steps]), np.array([[summary.final_return]])
        self._append(self._events, events.scalars(["final_return"], steps, values, time.time()))

    def sizes(self, durable: bool) -> dict[str, int]:
        if durable:
            for name in (EPISODES, UPDATES, self._events):
                with writing(self._folder / name), open(self._folder / name, "ab") as file:
                    os.fsync(file.fileno())
        return dict(self._sizes)


def _rows(row_format: str, columns: list[np.ndarray]) -> bytes:
    cells: list[float] = [0] * (len(columns) * len(columns[0]))
    for index, column in enumerate(columns):
        cells[index :: len(columns)] = column.tolist()
    return (row_format.encode() + b"\n") * len(columns[0]) % tuple(cells)


def refuse_linked_logs(folder: Path) -> None:
    for name in (EPISODES, UPDATES, *own_events(os.listdir(folder))):
        plain_file(folder / name)


def check_logs(folder: Path, checkpoint: Checkpoint) -> None:
    """Resuming cuts the CSV files by size, so they must still be as they were written."""
    episodes, steps, updates = checkpoint.counts
    for name, start in ((EPISODES, f"{episodes},{steps},"), (UPDATES, f"{updates},{episodes},")):
        size, path = checkpoint.log_sizes.get(name, 0), folder / name
        tail = b""
        if path.exists():
            with open(path, "rb") as file:
                file.seek(max(size - 4096, 0))
                tail = file.read(min(size, 4096))
        if episodes and not (
            tail.endswith(b"\n") and tail.splitlines()[-1].startswith(start.encode())
        ):
            raise UsageError(
                f"{path} is missing, or was changed or saved again since the checkpoint. "
                "Restore the file that pgrun wrote to resume this run."
            )
