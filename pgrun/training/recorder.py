"""Between the training loop and the run directories: what is written, and when."""

import contextlib
import dataclasses
import time
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any

import numpy as np
import torch

from pgrun.errors import UsageError
from pgrun.rollout.batch import Batch
from pgrun.store.checkpoint import (
    Checkpoint,
    merge_rows,
    read_checkpoint,
    rows_of,
    write_checkpoint,
)
from pgrun.store.logs import RunLog
from pgrun.store.run import Run, Summary
from pgrun.training.population import Population
from pgrun.training.snapshots import Snapshots

_FLUSH_SECONDS, _PROGRESS_SECONDS = 2.0, 0.1
_EVALUATION = "eval/return"


@dataclasses.dataclass(frozen=True)
class Progress:
    """[runs] arrays."""

    share_done: np.ndarray
    episodes: np.ndarray
    steps: np.ndarray
    recent_return: np.ndarray


class Recorder:
    """Continues each run from its checkpoint, if it has one.

    A run that ends stays in the population's arrays but plays no more episodes. Its state is copied
    at that moment, so what later happens to its row does not matter.
    """

    def __init__(
        self,
        runs: Sequence[Run],
        population: Population,
        stop: Any,
        report: Callable[[Progress], None],
    ) -> None:
        self._runs, self._population, self._tally = runs, population, population.tally
        self._stop, self._report = stop, report
        saved = [read_checkpoint(run.path) if run.has_checkpoint else None for run in runs]
        if any(saved):
            merged = merge_rows(population.state(), runs, saved)
            population.load_state({name: torch.from_numpy(value) for name, value in merged.items()})
        self._kept = Snapshots(population.policy, self._tally, saved)
        self._logs = [RunLog(run, checkpoint) for run, checkpoint in zip(runs, saved, strict=True)]
        self._earlier_seconds = [checkpoint.seconds if checkpoint else 0.0 for checkpoint in saved]

        self.active = np.ones(len(runs), bool)
        self._episode_rows: list[tuple[np.ndarray, ...]] = []
        self._update_rows: list[tuple[np.ndarray, np.ndarray, Mapping[str, np.ndarray]]] = []
        self._unwritten: list[tuple[int, Checkpoint | None, Summary]] = []
        self._began = self._flushed = self._saved = time.perf_counter()
        self._reported = -np.inf
        # A flush opens every run's files, so a huge population does it less often.
        self._flush_seconds = _FLUSH_SECONDS * max(len(runs) / 128, 1)
        for row, run in enumerate(runs):
            run.write_summary(self._summary(row, "running"))

    def continues(self) -> bool:
        """Call between updates. Ends the runs that are done, and writes whatever is due."""
        now = time.perf_counter()
        self._kept.keep_periodic(self.active)
        self._save(self.active & self._tally.done, "finished")
        if self._stop.value:
            self._save(self.active, "interrupted")
        elif now - self._saved >= self._population.settings.checkpoint_seconds:
            self._save(self.active, "running")
            self._flush()
            self._saved = time.perf_counter()

        going = bool(self.active.any())
        if not going or now - self._flushed >= self._flush_seconds:
            self._flush()
        if not going or now - self._reported >= _PROGRESS_SECONDS:
            tally, self._reported = self._tally, now
            share = np.where(self.active | self._stop.value, tally.budget_used.clip(max=1), 1.0)
            self._report(Progress(share, tally.episodes, tally.steps, tally.recent_return))
        return going

    @contextlib.contextmanager
    def saving_on_error(self) -> Iterator[None]:
        try:
            yield
        except Exception:
            self._save(self.active, "running")
            self._flush()
            raise

    def fail(self, faults: Mapping[int, str]) -> None:
        for row, message in faults.items():
            self._save(np.arange(len(self.active)) == row, "failed", message)

    def consider_best(self, batch: Batch) -> None:
        self._kept.consider_best(self.active, batch.episodes_by_run.lengths)

    def record(self, batch: Batch, metrics: Mapping[str, np.ndarray]) -> None:
        self._episode_rows.append(
            (batch.run, self.active[batch.run], batch.episode_returns, batch.lengths)
        )
        tagged = {f"train/{name}": values for name, values in metrics.items()}
        if self._population.settings.eval_every:
            tagged[_EVALUATION] = np.full(len(self._runs), np.nan)
        self._update_rows.append((self.active, self._tally.counts.copy(), tagged))

    def record_evaluation(self, returns: np.ndarray) -> None:
        """For the update just recorded. NaN where there was none."""
        self._update_rows[-1][2][_EVALUATION][:] = returns

    def _summary(self, row: int, status: str, error: str | None = None) -> Summary:
        tally = self._tally
        return Summary(
            status=status,
            seed=self._runs[row].settings.seed,
            episodes=int(tally.episodes[row]),
            steps=int(tally.steps[row]),
            updates=int(tally.updates[row]),
            final_return=float(tally.recent_return[row]) if tally.episodes[row] else None,
            seconds=self._earlier_seconds[row] + time.perf_counter() - self._began,
            error=error,
            device=str(self._population.device),
        )

    def _save(self, chosen: np.ndarray, status: str, error: str | None = None) -> None:
        """Copy these runs' state, for the next flush to write."""
        if not chosen.any():
            return
        rows = np.flatnonzero(chosen)
        states = rows_of(self._population.state(), rows)
        for row, tensors, (kept, to_beat) in zip(
            rows.tolist(), states, self._kept.of(rows), strict=True
        ):
            summary = self._summary(row, status, error)
            checkpoint = Checkpoint(
                self._runs[row].settings, tensors, kept, to_beat, summary.seconds
            )
            if not (usable := checkpoint.is_finite()):
                diverged = f"By episode {summary.episodes}, training diverged: try a smaller lr."
                summary = self._summary(row, "failed", error or diverged)
            self._unwritten.append((row, checkpoint if usable else None, summary))
            if summary.status != "running":
                self.active = self.active.copy()  # recorded updates still refer to the old array
                self.active[row] = False

    def _flush(self) -> None:
        """Logs first, so that a checkpoint never counts rows that are not on disk."""
        if self._update_rows:
            self._write_logs()
        for row, checkpoint, summary in self._unwritten:
            run, log = self._runs[row], self._logs[row]
            if checkpoint:
                # Only a checkpoint that replaces another has anything to lose to a power cut.
                sizes = log.sizes(durable=run.has_checkpoint)
                write_checkpoint(run.path, dataclasses.replace(checkpoint, log_sizes=sizes))
            if summary.status == "finished":
                log.write_final_return(summary)
            run.write_summary(summary)
        self._unwritten.clear()
        self._flushed = time.perf_counter()

    def _write_logs(self) -> None:
        owners, is_sound, returns, lengths = map(
            np.concatenate, zip(*self._episode_rows, strict=True)
        )
        owners[~is_sound] = -1  # the batch that made a run fail is not logged
        order = np.argsort(owners, kind="stable")
        bounds = np.searchsorted(owners[order], np.arange(len(self._runs) + 1))
        actives, counts, metrics = zip(*self._update_rows, strict=True)
        tags = list(metrics[0])
        if any(update.keys() != metrics[0].keys() for update in metrics):
            raise UsageError("A baseline's fit must return the same metric names every time.")
        active, counters = np.array(actives), np.array(counts)
        values = np.array([[update[tag] for tag in tags] for update in metrics])
        seconds = time.perf_counter() - self._flushed
        for row, log in enumerate(self._logs):
            if len(own := order[bounds[row] : bounds[row + 1]]):
                present = active[:, row]
                updates = counters[present, :, row], tags, values[present, :, row]
                log.append(returns[own], lengths[own], *updates, seconds)
        self._episode_rows.clear()
        self._update_rows.clear()
