"""From a population to its run directories: logs, checkpoints and summaries."""

import dataclasses
import time
from collections.abc import Callable, Sequence

import numpy as np

from pgrun.envs.saved_spaces import spaces_text
from pgrun.kernels.link import working_clock
from pgrun.messages import notify
from pgrun.rollout.batch import Batch
from pgrun.store.checkpoint import Checkpoint, KeptPolicy, rows_of, write_checkpoint
from pgrun.store.files import FileInUseError
from pgrun.store.logs import RunLog
from pgrun.store.run import Run, Summary
from pgrun.training.learner import Learner
from pgrun.training.metrics import MetricsBuffer
from pgrun.training.snapshots import Snapshots
from pgrun.training.verdict import Verdict

_RETRY_SECONDS, _STEPS_TO_TELL = 0.5, 50_000


class Recorder:
    def __init__(
        self, runs: Sequence[Run], learner: Learner, saved: list[Checkpoint | None]
    ) -> None:
        self._runs, self._learner = runs, learner
        self.metrics = MetricsBuffer(learner.counters, len(learner.env.info_keys))
        self.snapshots = Snapshots(learner, saved)
        self._logs = [
            RunLog(run, checkpoint, learner.env.info_keys)
            for run, checkpoint in zip(runs, saved, strict=True)
        ]
        self._earlier_seconds = [checkpoint.seconds if checkpoint else 0.0 for checkpoint in saved]
        self._spaces = spaces_text(*learner.env.spaces, learner.policy.actions)
        self.latest: Batch | None = None  # as it was played
        self._is_reviewed = np.zeros(len(runs), bool)
        self._last_updates = np.full(len(runs), np.inf)
        self._unwritten: list[tuple[int, Checkpoint | None, Summary]] = []
        self._began = self.flushed_at = working_clock()
        for row, run in enumerate(runs):
            run.write_summary(self._summary(row, "running"))

    def _summary(self, row: int, status: str, error: str | None = None) -> Summary:
        own = self._learner.counters.table[row]
        return Summary(
            status=status,
            seed=self._runs[row].settings.seed,
            episodes=int(own["episodes"]),
            steps=int(own["steps"]),
            updates=int(own["updates"]),
            first_return=float(own["first_total"] / own["first_episodes"])
            if own["first_episodes"]
            else None,
            final_return=float(own["score"]) if own["episodes"] else None,
            scored_episodes=int(own["last"] - own["first"]),
            recent_return=float(own["recent_return"]) if own["episodes"] else None,
            seconds=self._earlier_seconds[row] + working_clock() - self._began,
            error=error,
            device=self._learner.backend.device,
        )

    def stage(self, rows: np.ndarray, status: str, error: str | None = None) -> list[int]:
        """Copy these runs' state, for the next flush to write. Returns those that have ended.

        A run whose weights are not finite is saved as failed, with its earlier checkpoint.
        """
        states, ended = rows_of(self._learner.state(), rows), []
        for row, tensors, kept in zip(rows.tolist(), states, self.snapshots.of(rows), strict=True):
            summary = self._summary(row, status, error)
            run = self._runs[row]
            checkpoint = Checkpoint(
                run.path,
                run.settings,
                tensors,
                summary.episodes,
                kept,
                summary.seconds,
                self._spaces,
            )
            if not (usable := checkpoint.is_finite()):
                diverged = f"By episode {summary.episodes}, training diverged: try a smaller lr."
                summary = self._summary(row, "failed", error or diverged)
            elif status == "finished":
                summary.warnings = self._verdict(row, summary, kept).final()
            self._unwritten.append((row, checkpoint if usable else None, summary))
            if summary.status != "running":
                self._last_updates[row] = summary.updates
                ended.append(row)
        return ended

    def _verdict(self, row: int, summary: Summary, kept: dict[str, KeptPolicy]) -> Verdict:
        return Verdict(self._learner, row, self._runs[row].settings, summary, kept, self.latest)

    def warn_early(self) -> None:
        """Once for each run, when it has played enough to tell."""
        counters = self._learner.counters
        has_played = (counters.budget_used >= 0.1) | (counters.steps >= _STEPS_TO_TELL)
        due = np.flatnonzero(has_played & self._learner.active & ~self._is_reviewed)
        self._is_reviewed[due] = True
        for row, kept in zip(due.tolist(), self.snapshots.of(due) if len(due) else (), strict=True):
            for finding in self._verdict(row, self._summary(row, "running"), kept).early():
                notify(f"So far: {finding.text}")

    def flush(self, meanwhile: Callable[[], None] = lambda: None) -> None:
        """Logs first, so that a checkpoint never counts rows that are not on disk.

        `meanwhile` is called once training may go on beside the writing.
        """
        seconds, drained = (
            working_clock() - self.flushed_at,
            [*self.metrics.drain(self._last_updates)],
        )
        meanwhile()
        for row, log_rows in drained:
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
                sizes = log.sync(durable=run.has_checkpoint)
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
