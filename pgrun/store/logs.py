"""A run's growing files: episodes.csv, updates.csv and the TensorBoard events."""

import codecs
import contextlib
import csv
import dataclasses
import itertools
import os
import time
from collections import defaultdict
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import NamedTuple

import numpy as np

from pgrun.config.schema import SUCCESS
from pgrun.messages import UsageError
from pgrun.score import STEPS, ledger_of
from pgrun.store import events
from pgrun.store.checkpoint import Checkpoint
from pgrun.store.files import FileInUseError, append, refuse_link, write_whole, writing
from pgrun.store.run import EPISODES, EVENTS, UPDATES, Run, Summary, own_events
from pgrun.store.tables import EPISODE_COLUMNS, INFO, UPDATE_COLUMNS, read_table
from pgrun.text import csv_bytes

# TensorBoard's charts and its HParams columns go in the order of their tags, capitals first.
_FIRST_TAG = "Return/final_return"


class LogRows(NamedTuple):
    """Some more of a run's episodes, and the updates that they made."""

    returns: np.ndarray
    lengths: np.ndarray
    info: np.ndarray  # [episodes, keys]
    totals: np.ndarray  # [updates, 3]: episodes, steps and updates so far
    scores: np.ndarray  # [updates]
    tags: list[str]
    metrics: np.ndarray  # [updates, tags]


class RunLog:
    """Opening a log cuts away whatever was written after the checkpoint, which will be replayed."""

    def __init__(self, run: Run, checkpoint: Checkpoint | None, info_keys: Sequence[str]) -> None:
        self._folder, self._info_keys = run.path, info_keys
        # By file: the writes that wait, in order, for another program to close it.
        self._waiting: dict[str, list[Callable[[], None]]] = defaultdict(list)
        self._episodes, self._steps, _ = checkpoint.counts if checkpoint else (0, 0, 0)
        logs, present = logs_at(run.path, checkpoint), os.listdir(run.path)
        for name in logs.keys() & present:
            write_whole(run.path / name, logs[name], durable=bool(logs[name]))

        # A new file for each resume, since a running TensorBoard never rereads an old one.
        earlier = own_events(present)
        self._sizes = {name: _cut_events(run.path / name, checkpoint) for name in earlier}
        names = (f"{EVENTS}.{number:05}.pgrun" for number in itertools.count(len(earlier)))
        self._events = next(name for name in names if name not in earlier)
        opening = events.opening(self._steps + 1) + events.hyperparameters(run.settings.values())
        self._append(self._events, opening)

        asked = [key for key in info_keys if key != SUCCESS or key in run.settings.env.log_info]
        self._info_tags = [INFO + key for key in asked]
        self._knows_success = SUCCESS in asked
        if logs[EPISODES]:
            self._info_tags = _row(logs[EPISODES], 0)[len(EPISODE_COLUMNS) :]
            latest = dict(zip(_row(logs[EPISODES], 0), _row(logs[EPISODES], -1), strict=False))
            self._knows_success = bool(latest.get(INFO + SUCCESS))
        else:
            self._append(EPISODES, csv_bytes([[*EPISODE_COLUMNS, *self._info_tags]]))
        # An earlier release may have begun it, with other columns.
        self._update_tags = _row(logs[UPDATES], 0)[len(UPDATE_COLUMNS) :] if logs[UPDATES] else None

    def _append(self, name: str, content: bytes) -> None:
        def write() -> None:
            append(self._folder / name, content)
            if name == self._events:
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
        returns, lengths, _, counts, _, tags, metrics = rows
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
        self._append(self._events, self._board_records(rows, steps, info_by_tag, seconds))
        self._episodes, self._steps = int(numbers[-1]), int(steps[-1])

    def _info_columns(self, info: np.ndarray) -> np.ndarray:
        """In the file's order. From the first episode that tells of success, silence counts as failure."""
        columns = {INFO + key: values for key, values in zip(self._info_keys, info.T, strict=True)}
        if (success := columns.get(INFO + SUCCESS)) is not None:
            is_known = np.logical_or.accumulate(~np.isnan(success)) | self._knows_success
            success[is_known & np.isnan(success)] = 0
            self._knows_success = bool(is_known[-1])
            if self._knows_success and INFO + SUCCESS not in self._info_tags:
                self._info_tags.append(INFO + SUCCESS)
                self._write_when_free(EPISODES, self._add_success_column)
        nothing = np.full(len(info), np.nan)
        return np.reshape([columns.get(tag, nothing) for tag in self._info_tags], (-1, len(info))).T

    def _add_success_column(self) -> None:
        """An environment may first give `is_success` when it first succeeds."""
        header, _, body = (self._folder / EPISODES).read_bytes().partition(b"\n")
        content = header + f",{INFO}{SUCCESS}\n".encode() + body.replace(b"\n", b",\n")
        write_whole(self._folder / EPISODES, content, durable=bool(body))

    def _board_records(
        self, rows: LogRows, steps: np.ndarray, info: dict[str, np.ndarray], seconds: float
    ) -> bytes:
        """For TensorBoard, each at the steps played so far. `steps` has those at each episode's end."""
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
        of_updates = np.column_stack([rows.scores, rows.metrics])
        return b"".join([
            scalars(["episode/return", "episode/length"], steps, of_episodes),
            without_gaps([*info], steps, np.array([*info.values()]).T) if info else b"",
            without_gaps([_FIRST_TAG, *rows.tags], rows.totals[:, 1], of_updates),
            scalars(["speed/steps_per_second"], steps[-1:], np.array([[speed]])),
        ])  # fmt: skip

    def write_final_return(self, summary: Summary) -> None:
        """For the HParams table. It follows the checkpoint, so a longer budget later replaces it."""
        steps, values = np.array([summary.steps]), np.array([[summary.final_return]])
        self._append(self._events, events.scalars(["final_return"], steps, values, time.time()))

    def sync(self, durable: bool) -> dict[str, int]:
        """Put every row on disk, or raise FileInUseError. Gives the event files' sizes."""
        for name in self._waiting:
            self._catch_up(name)
        if durable:
            for name in (EPISODES, UPDATES, self._events):
                with writing(self._folder / name), open(self._folder / name, "ab") as file:
                    os.fsync(file.fileno())
        return dict(self._sizes)


def _rows(row_format: str, columns: list[np.ndarray]) -> bytes:
    cells: list[float] = [0] * (len(columns) * len(columns[0]))
    for index, column in enumerate(columns):
        cells[index :: len(columns)] = column.tolist()
    return ((row_format.encode() + b"\n") * len(columns[0]) % tuple(cells)).replace(b"nan", b"")


def logs_at(folder: Path, checkpoint: Checkpoint | None) -> dict[str, bytes]:
    """Each CSV log as it was at the checkpoint. An editor may have saved it since."""
    for name in (EPISODES, UPDATES, *own_events(os.listdir(folder))):
        refuse_link(folder / name)
    episodes, steps, updates = checkpoint.counts if checkpoint else (0, 0, 0)
    if not episodes:
        return {EPISODES: b"", UPDATES: b""}
    return {
        EPISODES: _first_rows(folder / EPISODES, EPISODE_COLUMNS, episodes, steps),
        UPDATES: _first_rows(folder / UPDATES, UPDATE_COLUMNS, updates, episodes),
    }


def _first_rows(path: Path, columns: list[str], count: int, second_cell: int) -> bytes:
    content = path.read_bytes().removeprefix(codecs.BOM_UTF8) if path.exists() else b""
    header, *rows = content.splitlines()[: count + 1] or [b""]
    names = header.decode(errors="replace").split(",")
    is_ours = names[: len(columns)] == columns
    if not (
        is_ours and len(rows) == count and rows[-1].startswith(b"%d,%d," % (count, second_cell))
    ):
        raise UsageError(
            f"{path} is missing, or its rows or columns were changed since the checkpoint. "
            "Restore the file that pgrun wrote to resume this run."
        )
    return b"\n".join([header, *rows, b""])


def _row(log: bytes, index: int) -> list[str]:
    """The first or the last."""
    line = log[log.rfind(b"\n", 0, -1) + 1 :] if index else log[: log.find(b"\n")]
    return next(csv.reader([line.decode()]))


def _cut_events(path: Path, checkpoint: Checkpoint | None) -> int:
    size = checkpoint.log_sizes.get(path.name, 0) if checkpoint else 0
    if size < path.stat().st_size:
        write_whole(path, path.read_bytes()[:size])
    return size


def with_ledger(checkpoint: Checkpoint) -> Checkpoint:
    """Formats 1 to 3 saved too few returns for the score's window, but the log has them all."""
    if "tally/ledger" in checkpoint.tensors:
        return checkpoint
    log, count = read_table(checkpoint.path / EPISODES, is_complete=False), checkpoint.episodes
    ledger = ledger_of(log.get("episode_return", np.empty(0))[:count])
    ledger[1:, STEPS] = log.get("steps", np.empty(0))[:count]
    return dataclasses.replace(checkpoint, tensors=checkpoint.tensors | {"tally/ledger": ledger})
