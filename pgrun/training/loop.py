"""The training loop: collect episodes, weigh each step, take the gradient, update, record."""

import contextlib
import functools
import itertools
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from pgrun.kernels.link import kernel, working_clock
from pgrun.kernels.replay import STOP, call, prepared, recording
from pgrun.messages import UsageError
from pgrun.rollout.batch import Batch, find_faults
from pgrun.store.checkpoint import Checkpoint, read_checkpoint
from pgrun.store.logs import with_ledger
from pgrun.store.run import Run, read_record
from pgrun.system.signals import Abandoned, Watchdog
from pgrun.training.learner import Learner
from pgrun.training.recorder import Recorder
from pgrun.updates.optimisers import norms

_FLUSH_SECONDS, _PROGRESS_SECONDS = 2.0, 0.1
_EVALUATION = "eval/return"
# Seconds that a stop waits for episodes. A resume plays a batch again, but not an evaluation.
_BATCH_PATIENCE, _EVAL_PATIENCE = 2.0, 20.0


_WORTH_REPLAYING, _MOST_REPLAYED = 400, 2**12  # updates
# A replay cannot be interrupted. It would take at most this long even with Python.
_STEPS_IN_A_REPLAY, _REPLAY_SECONDS = 2**17, 1.0


@kernel
def _check_due(counters: np.ndarray, active: np.ndarray, marks: np.ndarray) -> int:
    for run in range(len(counters)):
        if active[run] and (counters[run].done or counters[run].budget_used >= marks[run]):
            return STOP
    return 0


class Progress(NamedTuple):
    """[runs] arrays."""

    share_done: np.ndarray
    episodes: np.ndarray
    steps: np.ndarray
    score: np.ndarray


class Loop:
    """Continues each run from its checkpoint, if it has one. `stop.value` asks it to stop early."""

    def __init__(
        self,
        runs: Sequence[Run],
        learner: Learner,
        stop: Any,
        report: Callable[[Progress], None],
    ) -> None:
        saved = [with_ledger(read_checkpoint(r.path)) if r.has_checkpoint else None for r in runs]
        new = [row for row, run in enumerate(runs) if run.record.started_from and not saved[row]]
        if origins := {row: _origin(runs[row]) for row in new}:
            learner.start_from(origins)
        if any(saved):
            learner.resume(saved)
        self._learner, self._recorder = learner, Recorder(runs, learner, saved)
        for row, origin in origins.items():
            trained_on = origin.settings.task(), read_record(origin.path, origin.settings).task
            if trained_on == (runs[row].settings.task(), runs[row].record.task):
                self._recorder.snapshots.credit_first(row, origin)
        self._stop, self._report, self._watchdog = stop, report, Watchdog(stop)
        self._began = self._saved_at = working_clock()
        self._reported_at = -np.inf
        # A flush opens every run's files, so a huge population does it less often.
        self._flush_seconds = _FLUSH_SECONDS * max(len(runs) / 128, 1)

    def train(self) -> None:
        if not self._learner.env.dynamics:  # kernels cannot be interrupted
            self._watchdog.start()
        with contextlib.closing(self._watchdog):
            while self._continues():
                with contextlib.suppress(Abandoned):  # the next round saves and stops
                    self._replay(times) if (times := self._times_to_replay()) else self._update()

    def _update(self) -> None:
        learner, metrics = self._learner, self._recorder.metrics
        policy, estimator, counters = learner.policy, learner.estimator, learner.counters
        self._recorder.latest = None  # two batches of images would be too much memory
        with self._saving_on_error():  # the policy and the counters are still as they were
            raw = self._watchdog.call(learner.collect, _BATCH_PATIENCE)
            batch = policy.as_seen(raw)
            policy.check_acted(batch)
            estimate = estimator.estimate(batch)  # G, b and w
            objective = estimator.objective(policy, batch, estimate)
            first = part, _, gradient = next(parts := learner.parts_of(objective, batch.outputs))
            gradient_norms = norms(gradient, objective.layout)
            for run, message in find_faults(raw, gradient_norms, counters.episodes).items():
                self._save(np.array([run]), "failed", message)
            of_baseline = estimator.fit(batch, estimate.returns)

        rates = learner.learning_rates()
        counters.add(batch)
        self._recorder.latest = raw
        self._recorder.snapshots.consider_best(batch)
        learner.rollout.accept_batch()
        metrics.add(batch, estimate, objective.terms, gradient_norms, rates, of_baseline)
        if part.latest_extra_loss is not None:
            metrics.add_loss(part.latest_extra_loss)

        of_rule = learner.update(itertools.chain([first], parts), rates)
        policy.normaliser.update(raw.observations, objective.layout)
        learner.backend.threads.finish()  # the critic's steps
        for name, values in of_rule.items():
            metrics.set_latest(f"train/{name}", values)
        if learner.settings.eval_every:
            self._evaluate(batch)

    def _times_to_replay(self) -> int:
        """0 unless updates are tiny, and so many that they repay the milliseconds of setting up."""
        learner, counters = self._learner, self._learner.counters
        if not (steps := learner.most_steps_to_replay()) or learner.settings.checkpoint_seconds < 1:
            return 0
        is_long = counters.updates.max() > _WORTH_REPLAYING * counters.budget_used.max()
        return min(_STEPS_IN_A_REPLAY // steps, _MOST_REPLAYED) if is_long else 0

    def _replay(self, times: int) -> None:
        """One update, and up to so many more of the same. At a fault they stop, for `_update` to meet it."""
        learner, recorder = self._learner, self._recorder
        episodes = (times + 1) * learner.most_episodes
        learner.counters.make_room(episodes)
        recorder.metrics.make_room(times + 1, episodes)
        marks, active = recorder.snapshots.next_marks, learner.active.copy()
        began = working_clock()
        with recording() as calls:
            self._update()
            goes_on = not call(_check_due, learner.counters.table, active, marks)
        if goes_on and np.array_equal(active, learner.active):
            times = min(times, int(_REPLAY_SECONDS / (working_clock() - began)))
            replay, threads = functools.partial(prepared(calls), times), learner.backend.threads
            if recorder.metrics.updates < _MOST_REPLAYED // 4:
                replay()
            else:  # their logs take as long to write as they took to train
                recorder.flush(meanwhile=lambda: threads.start(replay))
                threads.finish()
        if latest := recorder.latest:  # without its spare room
            recorder.latest = latest.select(np.arange(len(latest.lengths)), latest.counts)

    def _evaluate(self, batch: Batch) -> None:
        metrics, evaluate = self._recorder.metrics, self._learner.evaluate_where_due
        unknown = np.full(len(batch.counts), np.nan)
        metrics.set_latest(_EVALUATION, unknown)  # in case it is cut short
        with self._saving_on_error():
            means = self._watchdog.call(lambda: evaluate(batch), _EVAL_PATIENCE)
        metrics.set_latest(_EVALUATION, means)

    def _continues(self) -> bool:
        """Between updates: end the runs that are done, and write whatever is due."""
        learner, recorder, now = self._learner, self._recorder, working_clock()
        active, counters, stops = learner.active, learner.counters, self._stop.value
        recorder.snapshots.keep_periodic(active)
        self._save((active & counters.done).nonzero()[0], "finished")
        if stops:
            self._save(np.flatnonzero(active), "interrupted")
        elif now - self._saved_at >= learner.settings.checkpoint_seconds:
            self._save(np.flatnonzero(active), "running")
            recorder.flush()
            self._saved_at = working_clock()

        going = bool(np.count_nonzero(active))
        if (
            not going
            or recorder.metrics.is_full
            or now - recorder.flushed_at >= self._flush_seconds
        ):
            recorder.flush()
        if not going or now - self._reported_at >= _PROGRESS_SECONDS:
            if now - self._began >= self._flush_seconds:  # or the verdict will say it soon enough
                recorder.warn_early()
            self._reported_at = now
            share = np.where(active | stops, counters.budget_used.clip(max=1), 1.0)
            self._report(Progress(share, counters.episodes, counters.steps, counters.score))
        return going

    def _save(self, rows: np.ndarray, status: str, error: str | None = None) -> None:
        if len(rows):
            self._learner.active[self._recorder.stage(rows, status, error)] = False

    @contextlib.contextmanager
    def _saving_on_error(self) -> Iterator[None]:
        try:
            yield
        except (Exception, SystemExit):
            self._save(np.flatnonzero(self._learner.active), "running")
            self._recorder.flush()
            raise


def _origin(run: Run) -> Checkpoint:
    """The saved policy that the run's record names."""
    recorded = run.record.started_from or {}
    origin = read_checkpoint(Path(str(recorded["directory"])))
    if (origin := origin.choose(str(run.settings.init.checkpoint))).digest != recorded["digest"]:
        raise UsageError(
            f"{origin.path} has trained further since this run was planned. "
            "To start from its present policy, use pgrun resume."
        )
    return origin
