"""From a population to its run directories: logs, checkpoints and summaries."""

import dataclasses
import time
from collections.abc import Sequence

import numpy as np

from pgrun.caller import notify
from pgrun.envs.saved_spaces import spaces_text
from pgrun.kernels.link import working_clock
from pgrun.store.checkpoint import Checkpoint, rows_of, write_checkpoint
from pgrun.store.files import FileInUseError
from pgrun.store.logs import RunLog
from pgrun.store.run import Run, Summary
from pgrun.training.learner import Learner
from pgrun.training.metrics import MetricsBuffer
from pgrun.training.snapshots import Snapshots

_RETRY_SECONDS = 0.5


class Recorder:
    def __init__(
        self, runs: Sequence[Run], learner: Learner, saved: list[Checkpoint | None]
    ) -> None:
        self._runs, self._learner = runs, learner
        self.metrics = MetricsBuffer(learner.counters)
        self.snapshots = Snapshots(learner.policy, learner.counters, saved)
        self._logs = [
            RunLog(run, checkpoint, learner.env.info_keys)
            for run, checkpoint in zip(runs, saved, strict=True)
        ]
        self._earlier_seconds = [checkpoint.seconds if checkpoint else 0.0 for checkpoint in saved]
        self._spaces = spaces_text(*learner.env.spaces)
        self._last_updates = np.full(len(runs), np.inf)
        self._unwritten: list[tuple[int, Checkpoint | None, Summary]] = []
        self._began = self.flushed_at = working_clock()
        for row, run in enumerate(runs):
            run.write_summary(self._summary(row, "running"))

    def _summary(self, row: int, status: str, error: str | None = None) -> Summary:
        counters = self._learner.counters
        return Summary(
            status=status,
            seed=self._runs[row].settings.seed,
            episodes=int(counters.episodes[row]),
            steps=int(counters.steps[row]),
            updates=int(counters.updates[row]),
            final_return=float(counters.recent_return[row]) if counters.episodes[row] else None,
            seconds=self._earlier_seconds[row] + working_clock() - self._began,
            error=error,
            device=self._learner.backend.device,
        )

    def save(self, rows: np.ndarray, status: str, error: str | None = None) -> list[int]:
        """Copy these runs' state, for the next flush to write. Returns those that have ended.

        A run whose weights are not finite is saved as failed, with its earlier checkpoint.
        """
        states, ended = rows_of(self._learner.state(), rows), []
        for row, tensors, (kept, to_beat) in zip(
            rows.tolist(), states, self.snapshots.of(rows), strict=True
        ):
            summary = self._summary(row, status, error)
            run = self._runs[row]
            checkpoint = Checkpoint(
                run.path, run.settings, tensors, summary.episodes, kept, to_beat, summary.seconds,
                spaces=self._spaces,
            )  # fmt: skip
            if not (usable := checkpoint.is_finite()):
                diverged = f"By episode {summary.episodes}, training diverged: try a smaller lr."
                summary = self._summary(row, "failed", error or diverged)
            self._unwritten.append((row, checkpoint if usable else None, summary))
            if summary.status != "running":
                self._last_updates[row] = summary.updates
                ended.append(row)
        return ended

    def flush(self) -> None:
        """Logs first, so that a checkpoint never counts rows that are not on disk."""
        seconds = working_clock() - self.flushed_at
        for row, log_rows in self.metrics.drain(self._last_updates):
            self._logs[row].append(log_rows, seconds)
        self._write_saved()
        while self._unwritten and not self._learner.active.any():
            time.sleep(_RETRY_SECONDS)
            self._write_saved()
        self.flushed_at = working_clock()

    def _write_saved(self) -> None:
        """While a log is open elsewhere, a run skips its checkpoints, and its last one waits."""
        saved, self._unwritten = self._unwritten, []
        for row, checkpoint, summary in saved:
            run, log = self._runs[row], self._logs[row]
            try:
                # Only a checkpoint that replaces another has anything to lose to a power cut.
                sizes = log.sizes(durable=run.has_checkpoint)
                if checkpoint:
                    write_checkpoint(dataclasses.replace(checkpoint, log_sizes=sizes))
            except FileInUseError as error:
                notify(f"{error} Until then, the run keeps training but cannot be saved or finish.")
                if summary.status != "running":
                    self._unwritten.append((row, checkpoint, summary))
                continue
            if summary.status == "finished":
                log.write_final_return(summary)
            run.write_summary(summary)
