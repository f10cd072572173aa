"""From a population to its run directories: logs, checkpoints and summaries."""

import dataclasses
import time
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from pgrun.caller import notify
from pgrun.envs.saved_spaces import spaces_text
from pgrun.kernels.link import working_clock
from pgrun.plugins.digests import source_digests
from pgrun.store.checkpoint import Checkpoint, rows_of, write_checkpoint
from pgrun.store.files import FileInUseError
from pgrun.store.logs import RunLog
from pgrun.store.origin import Origin
from pgrun.store.run import Run, Summary
from pgrun.training.metrics import MetricsBuffer
from pgrun.training.population import Population
from pgrun.training.snapshots import Snapshots

_RETRY_SECONDS = 0.5


class Recorder:
    def __init__(
        self,
        runs: Sequence[Run],
        population: Population,
        saved: list[Checkpoint | None],
        origins: Mapping[int, Origin],
    ) -> None:
        self._runs, self._population = runs, population
        self.metrics = MetricsBuffer(population.counters)
        self.snapshots = Snapshots(population.policy, population.counters, saved)
        self._logs = [
            RunLog(run, checkpoint, population.env.info_keys)
            for run, checkpoint in zip(runs, saved, strict=True)
        ]
        self._earlier_seconds = [checkpoint.seconds if checkpoint else 0.0 for checkpoint in saved]
        env = population.env
        self._spaces = spaces_text(*env.spaces)
        digests = source_digests(population.settings, env.modules) | env.class_digests
        self._sources = [_sources_of(run, c, digests) for run, c in zip(runs, saved, strict=True)]
        for row, origin in origins.items():
            self._sources[row]["started_from"] = origin.record
        self._last_updates = np.full(len(runs), np.inf)
        self._unwritten: list[tuple[int, Checkpoint | None, Summary]] = []
        self._told: set[str] = set()
        self._began = self.flushed_at = working_clock()
        for row, run in enumerate(runs):
            run.write_summary(self._summary(row, "running"))

    def _summary(self, row: int, status: str, error: str | None = None) -> Summary:
        counters = self._population.counters
        return Summary(
            status=status,
            seed=self._runs[row].settings.seed,
            episodes=int(counters.episodes[row]),
            steps=int(counters.steps[row]),
            updates=int(counters.updates[row]),
            final_return=float(counters.recent_return[row]) if counters.episodes[row] else None,
            seconds=self._earlier_seconds[row] + working_clock() - self._began,
            error=error,
            device=self._population.backend.device,
            **self._sources[row],
        )

    def save(self, rows: np.ndarray, status: str, error: str | None = None) -> list[int]:
        """Copy these runs' state, for the next flush to write. Returns those that have ended.

        A run whose weights are not finite is saved as failed, with its earlier checkpoint.
        """
        states, ended = rows_of(self._population.state(), rows), []
        for row, tensors, (snapshots, to_beat) in zip(
            rows.tolist(), states, self.snapshots.of(rows), strict=True
        ):
            summary = self._summary(row, status, error)
            settings = self._runs[row].settings
            checkpoint = Checkpoint(
                settings, tensors, snapshots, to_beat, summary.seconds, spaces=self._spaces
            )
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
        while self._unwritten and not self._population.active.any():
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
                    write_checkpoint(run.path, dataclasses.replace(checkpoint, log_sizes=sizes))
            except FileInUseError as error:
                if str(error) not in self._told:
                    self._told.add(str(error))
                    notify(
                        f"{error} Until then, the run keeps training but cannot be saved or finish."
                    )
                if summary.status != "running":
                    self._unwritten.append((row, checkpoint, summary))
                continue
            if summary.status == "finished":
                log.write_final_return(summary)
            run.write_summary(summary)


def _sources_of(run: Run, checkpoint: Checkpoint | None, digests: dict[str, str]) -> dict[str, Any]:
    """The summary's record of the code that trained this run, with any change since its checkpoint."""
    if not checkpoint:
        return {"sources": digests}
    earlier = run.read_summary()
    sources, changes = digests | earlier.sources, earlier.source_changes
    for module, digest in digests.items():
        if not sources[module].endswith(digest):
            sources[module] += f">{digest}"
            changes.append(f"{module} changed after episode {checkpoint.counts[0]}")
            notify(
                f"The code of {module} has changed since the checkpoint. "
                "Training goes on with the new code, and summary.json records that."
            )
    return {"sources": sources, "source_changes": changes, "started_from": earlier.started_from}
