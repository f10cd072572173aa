"""A run's growing files: episodes.csv, updates.csv and the TensorBoard events."""

import contextlib
import csv
import itertools
import os
import time
from collections import defaultdict
from collections.abc import Callable, Sequence

import numpy as np

from pgrun.config.schema import SUCCESS, defining_values
from pgrun.store import events
from pgrun.store.board_records import BoardRecords, LogRows
from pgrun.store.checkpoint import Checkpoint
from pgrun.store.files import FileInUseError, append, write_whole, writing
from pgrun.store.links import plain_file, unshare
from pgrun.store.log_checks import SUCCESS_COLUMN, check_logs
from pgrun.store.run import EPISODES, EVENTS, UPDATES, Run, Summary, own_events
from pgrun.store.tables import EPISODE_COLUMNS, INFO, UPDATE_COLUMNS
from pgrun.text import csv_bytes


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
