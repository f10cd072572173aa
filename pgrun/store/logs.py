"""A run's growing files: episodes.csv, updates.csv and the TensorBoard events."""

import contextlib
import csv
import itertools
import os
import time
from collections import defaultdict
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import NamedTuple

import numpy as np

from pgrun.config.schema import RECENT_EPISODES, SUCCESS, defining_values
from pgrun.errors import UsageError
from pgrun.store import events
from pgrun.store.checkpoint import Checkpoint
from pgrun.store.files import FileInUseError, append, plain_file, unshare, write_whole, writing
from pgrun.store.run import EPISODES, EVENTS, UPDATES, Run, Summary, own_events
from pgrun.store.tables import EPISODE_COLUMNS, INFO, UPDATE_COLUMNS
from pgrun.text import csv_bytes


class LogRows(NamedTuple):
    """Some more of a run's episodes, and the updates that they made."""

    returns: np.ndarray
    lengths: np.ndarray
    info: np.ndarray  # [episodes, keys]
    totals: np.ndarray  # [updates, 3]: episodes, steps and updates so far
    tags: list[str]
    metrics: np.ndarray  # [updates, tags]


class RunLog:
    """Opening a log cuts away whatever was written after the checkpoint, which will be replayed."""

    def __init__(self, run: Run, checkpoint: Checkpoint | None, info_keys: Sequence[str]) -> None:
        self._folder, self._info_keys = run.path, info_keys
        # By file: the writes that wait, in order, for another program to close it.
        self._waiting: dict[str, list[Callable[[], None]]] = defaultdict(list)
        self._episodes, self._steps, _ = checkpoint.counts if checkpoint else (0, 0, 0)
        self._board = BoardRecords(checkpoint)
        earlier = own_events(present := os.listdir(run.path))
        self._sizes = dict.fromkeys([EPISODES, UPDATES, *earlier], 0)
        saved = check_logs(run.path, checkpoint) if checkpoint else {}
        for name in self._sizes.keys() & present:
            if facts := plain_file(path := run.path / name):
                size = min(saved.get(name, 0), facts.st_size)
                with writing(path):
                    unshare(path)
                    os.truncate(path, size)
                self._sizes[name] = size

        # A new file for each resume, since a running TensorBoard never rereads an old one.
        names = (f"{EVENTS}.{number:05}.pgrun" for number in itertools.count(len(earlier)))
        self._events = next(name for name in names if name not in earlier)
        settings = defining_values(run.settings)
        self._append(
            self._events, events.opening(self._steps + 1) + events.hyperparameters(settings)
        )
        if checkpoint and self._sizes[EPISODES] > checkpoint.log_sizes.get(EPISODES, 0):
            self._rewrite_episodes(_without_success_column)
            self._catch_up(EPISODES)  # its header is read next
        if self._sizes[EPISODES]:
            self._info_tags = self._header(EPISODES)[len(EPISODE_COLUMNS) :]
        else:
            asked = [key for key in info_keys if key != SUCCESS or key in run.settings.env.log_info]
            self._info_tags = [INFO + key for key in asked]
            self._append(EPISODES, csv_bytes([[*EPISODE_COLUMNS, *self._info_tags]]))
        # An earlier release may have begun it, with other columns.
        self._update_tags = (
            self._header(UPDATES)[len(UPDATE_COLUMNS) :] if self._sizes[UPDATES] else None
        )

    def _header(self, name: str) -> list[str]:
        with open(self._folder / name, encoding="utf-8", newline="") as file:
            return next(csv.reader(file))

    def _append(self, name: str, content: bytes) -> None:
        def write() -> None:
            append(self._folder / name, content)
            self._sizes[name] = self._sizes.get(name, 0) + len(content)

        self._write_when_free(name, write)

    def _write_when_free(self, name: str, write: Callable[[], None]) -> None:
        self._waiting[name].append(write)
        with contextlib.suppress(FileInUseError):
            self._catch_up(name)

    def _catch_up(self, name: str) -> None:
        while writes := self._waiting[name]:
            writes[0]()
            del writes[0]

    def append(self, rows: LogRows, seconds: float) -> None:
        """Log what happened in the last `seconds`."""
        returns, lengths, _, counts, tags, metrics = rows
        numbers = self._episodes + 1 + np.arange(len(returns))
        steps = self._steps + lengths.cumsum()
        info = self._info_columns(rows.info)
        cells = [numbers, steps, returns, lengths, *info.T]
        self._append(EPISODES, _rows("%d,%d,%.12g,%d" + ",%.12g" * info.shape[1], cells))

        columns = dict(zip(tags, metrics.T, strict=True))
        if begun := self._update_tags:
            columns = {tag: columns.get(tag, np.full(len(counts), np.nan)) for tag in begun}
        else:
            self._update_tags = list(tags)
            self._append(UPDATES, csv_bytes([[*UPDATE_COLUMNS, *tags]]))
        cells = [counts[:, 2], *counts.T[:2], *columns.values()]
        self._append(UPDATES, _rows("%d,%d,%d" + ",%.6g" * len(columns), cells))

        info_by_tag = dict(zip(self._info_tags, info.T, strict=True))
        self._append(self._events, self._board.records(rows, steps, info_by_tag, seconds))
        self._episodes, self._steps = int(numbers[-1]), int(steps[-1])

    def _info_columns(self, info: np.ndarray) -> np.ndarray:
        """In the file's order. From the first episode that tells of success, silence counts as failure."""
        columns = {INFO + key: values for key, values in zip(self._info_keys, info.T, strict=True)}
        if (success := columns.get(INFO + SUCCESS)) is not None:
            is_known = np.logical_or.accumulate(~np.isnan(success)) | (
                INFO + SUCCESS in self._info_tags
            )
            success[is_known & np.isnan(success)] = 0
            if is_known[-1] and INFO + SUCCESS not in self._info_tags:
                # An environment may first give it when it first succeeds.
                self._info_tags.append(INFO + SUCCESS)
                self._rewrite_episodes(_with_success_column)
        nothing = np.full(len(info), np.nan)
        return np.reshape([columns.get(tag, nothing) for tag in self._info_tags], (-1, len(info))).T

    def _rewrite_episodes(self, change: Callable[[bytes, bytes], tuple[bytes, bytes]]) -> None:
        def write() -> None:
            header, _, body = (self._folder / EPISODES).read_bytes().partition(b"\n")
            content = b"\n".join(change(header, body))
            write_whole(self._folder / EPISODES, content, durable=bool(body))
            self._sizes[EPISODES] = len(content)

        self._write_when_free(EPISODES, write)

    def write_final_return(self, summary: Summary) -> None:
        """For the HParams table. It follows the checkpoint, so a longer budget later replaces it."""
        steps, values = np.array([summary.steps]), np.array([[summary.final_return]])
        self._append(self._events, events.scalars(["final_return"], steps, values, time.time()))

    def sizes(self, durable: bool) -> dict[str, int]:
        """With every row on disk. Raises FileInUseError while that cannot be."""
        for name in self._waiting:
            self._catch_up(name)
        if durable:
            for name in (EPISODES, UPDATES, self._events):
                with writing(self._folder / name), open(self._folder / name, "ab") as file:
                    os.fsync(file.fileno())
        return dict(self._sizes)


def _with_success_column(header: bytes, body: bytes) -> tuple[bytes, bytes]:
    return header + SUCCESS_COLUMN, body.replace(b"\n", b",\n")


def _without_success_column(header: bytes, body: bytes) -> tuple[bytes, bytes]:
    """For a resume from before the column was added."""
    return header.removesuffix(SUCCESS_COLUMN), body.replace(b",\n", b"\n")


def _rows(row_format: str, columns: list[np.ndarray]) -> bytes:
    cells: list[float] = [0] * (len(columns) * len(columns[0]))
    for index, column in enumerate(columns):
        cells[index :: len(columns)] = column.tolist()
    return ((row_format.encode() + b"\n") * len(columns[0]) % tuple(cells)).replace(b"nan", b"")


SUCCESS_COLUMN = f",{INFO}{SUCCESS}".encode()


def refuse_linked_logs(folder: Path) -> None:
    for name in (EPISODES, UPDATES, *own_events(os.listdir(folder))):
        plain_file(folder / name)


def check_logs(folder: Path, checkpoint: Checkpoint) -> dict[str, int]:
    """The sizes that resuming cuts the logs to. The CSV files must still be as they were written."""
    (episodes, steps, updates), sizes = checkpoint.counts, dict(checkpoint.log_sizes)
    if not episodes:
        return sizes | {EPISODES: 0}
    widened = sizes.get(EPISODES, 0) + len(SUCCESS_COLUMN) + episodes  # since the checkpoint
    for name, candidates, start in (
        (EPISODES, [sizes.get(EPISODES, 0), widened], f"{episodes},{steps},"),
        (UPDATES, [sizes.get(UPDATES, 0)], f"{updates},{episodes},"),
    ):
        if not (fitting := [size for size in candidates if _ends_row(folder / name, size, start)]):
            raise UsageError(
                f"{folder / name} is missing, or was changed or saved again since the checkpoint. "
                "Restore the file that pgrun wrote to resume this run."
            )
        sizes[name] = fitting[0]
    return sizes


def _ends_row(path: Path, size: int, start: str) -> bool:
    """Whether the file's first `size` bytes end with a whole row that has this start."""
    if not path.exists() or path.stat().st_size < size:
        return False
    with open(path, "rb") as file:
        file.seek(max(size - 4096, 0))
        tail = file.read(min(size, 4096))
    return tail.endswith(b"\n") and tail.splitlines()[-1].startswith(start.encode())


# TensorBoard's charts and its HParams columns go in the order of their tags, capitals first.
_FIRST_TAG = "Return/final_return"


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
