"""From a population to its run directories: each update's metrics, checkpoints and summaries."""

import dataclasses
import time
from collections.abc import Iterator, Sequence

import numpy as np

from pgrun.envs.saved_spaces import spaces_text
from pgrun.estimator.baselines.base import Metrics
from pgrun.estimator.estimator import Estimate
from pgrun.estimator.gradient import SurrogateTerms
from pgrun.kernels.each import PerRun, PerStep, each_run
from pgrun.kernels.link import working_clock
from pgrun.messages import UsageError, notify
from pgrun.rollout.batch import Batch
from pgrun.store.checkpoint import Checkpoint, KeptPolicy, rows_of, write_checkpoint
from pgrun.store.files import FileInUseError
from pgrun.store.logs import LogRows, RunLog
from pgrun.store.run import Run, Summary
from pgrun.training.counters import Counters
from pgrun.training.learner import Learner
from pgrun.training.snapshots import Snapshots
from pgrun.training.verdict import Verdict
from pgrun.updates.objective import Objective

_MEASURED = ("loss", "entropy", "baseline_fit", "gradient_norm", "lr")
_TOTALS = ("episodes", "steps", "updates")
_ROW = np.dtype(
    [
        *((name, "i8") for name in (*_TOTALS, "batch_size")),
        *((name, "f8") for name in ("score", *_MEASURED)),
    ]
)
_CAPACITY = 2**18  # updates of all runs together


@each_run
def _measure(
    terms: SurrogateTerms,
    returns: PerStep,
    baseline: PerStep,
    gradient_norm: PerRun[float],
    rate: PerRun[float],
    counters: PerRun,
    row: PerRun,
) -> None:
    objective, entropy, squared_return, squared_error = 0.0, 0.0, 0.0, 0.0
    for t in range(len(returns)):
        objective += np.float64(terms.weights[t]) * terms.log_probs[t]
        entropy += terms.entropy[t]
        squared_return += np.float64(returns[t]) ** 2
        squared_error += np.float64(returns[t] - baseline[t]) ** 2
    row.loss = -(objective + terms.entropy_bonus * entropy) / terms.num_episodes
    row.entropy = entropy / len(returns)
    row.baseline_fit = 1 - squared_error / squared_return if squared_return else 0.0
    row.gradient_norm, row.lr, row.batch_size = gradient_norm, rate, int(terms.num_episodes)
    row.episodes, row.steps, row.updates = counters.episodes, counters.steps, counters.updates
    row.score = counters.score


class MetricsBuffer:
    def __init__(self, counters: Counters) -> None:
        self._counters, runs = counters.table, len(counters.table)
        self._rows = np.zeros((max(_CAPACITY // runs, 64), runs), _ROW)
        # The metrics that only some settings have: the baseline's, by name, and the rest, by tag.
        self._of_baseline: dict[str, np.ndarray] = {}
        self._others: dict[str, np.ndarray] = {}
        self._returns: list[np.ndarray] = []
        self._lengths: list[np.ndarray] = []
        self._info: list[np.ndarray] = []

    @property
    def is_full(self) -> bool:
        return len(self._returns) == len(self._rows)

    def add(
        self,
        batch: Batch,
        estimate: Estimate,
        objective: Objective,
        gradient_norms: np.ndarray,
        rates: np.ndarray,
        of_baseline: Metrics,
    ) -> None:
        update = len(self._returns)
        _measure(
            batch.layout, objective.terms, estimate.monte_carlo, estimate.baseline, gradient_norms, rates,
            self._counters, self._rows[update],
        )  # fmt: skip
        if of_baseline.keys() != self._of_baseline.keys():
            if self._of_baseline or update:
                raise UsageError("A baseline's fit must return the same metric names every time.")
            self._of_baseline = {name: np.empty(self._rows.shape) for name in of_baseline}
        self._returns.append(batch.episode_returns)
        self._lengths.append(batch.lengths)
        self._info.append(batch.info)
        for name, values in of_baseline.items():
            self._of_baseline[name][update] = values
        if (extra_loss := objective.latest_extra_loss) is not None:
            self._rows["loss"][update] += extra_loss
            self.set_latest("train/extra_loss", extra_loss)

    def set_latest(self, tag: str, values: np.ndarray | float) -> None:
        """A further metric of the update that was added last. Set it at every update."""
        if tag not in self._others:
            self._others[tag] = np.empty(self._rows.shape)
        self._others[tag][len(self._returns) - 1] = values

    def drain(self, last_updates: np.ndarray) -> Iterator[tuple[int, LogRows]]:
        """Each run's rows as far as its entry of `last_updates`, which leaves out a batch that failed."""
        if not (count := len(self._returns)):
            return
        rows = self._rows[:count].copy()
        returns, lengths, info = map(np.concatenate, (self._returns, self._lengths, self._info))
        self._rows[:count], self._returns, self._lengths, self._info = 0, [], [], []

        is_logged = (rows["batch_size"] > 0) & (rows["updates"] <= last_updates)
        runs = np.arange(rows.shape[1])
        owners = np.where(is_logged, runs, -1).ravel().repeat(rows["batch_size"].ravel())
        order = np.argsort(owners, kind="stable")
        bounds = np.searchsorted(owners[order], np.arange(len(runs) + 1))
        columns = {f"train/{name}": rows[name] for name in _MEASURED}
        for name, values in self._of_baseline.items():
            is_taken = name in _MEASURED or f"train/{name}" in self._others
            columns[f"train/baseline_{name}" if is_taken else f"train/{name}"] = values[:count]
        columns |= {tag: values[:count] for tag, values in self._others.items()}
        table = np.stack(list(columns.values()), axis=2)
        totals = np.stack([rows[name] for name in _TOTALS], axis=2)
        for run in np.flatnonzero(is_logged.any(0)).tolist():
            episodes, updates = order[bounds[run] : bounds[run + 1]], is_logged[:, run]
            yield run, LogRows(
                returns[episodes], lengths[episodes], info[episodes],
                totals[updates, run], rows["score"][updates, run], [*columns], table[updates, run],
            )  # fmt: skip


_RETRY_SECONDS, _STEPS_TO_TELL = 0.5, 50_000


class Recorder:
    def __init__(
        self, runs: Sequence[Run], learner: Learner, saved: list[Checkpoint | None]
    ) -> None:
        self._runs, self._learner = runs, learner
        self.metrics = MetricsBuffer(learner.counters)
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
        for row, kept in zip(due.tolist(), self.snapshots.of(due), strict=True):
            for finding in self._verdict(row, self._summary(row, "running"), kept).early():
                notify(f"So far: {finding.text}")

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
