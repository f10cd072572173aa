"""Evaluate every run under a directory, for the command and for Python."""

import contextlib
import sys
import traceback
from collections.abc import Sequence
from pathlib import Path

from pgrun.envs.making import local_factory
from pgrun.errors import UsageError
from pgrun.plugins.imports import check_trust
from pgrun.saved.evaluation import Evaluation, Evaluator, Options
from pgrun.saved.evaluation_tables import describe
from pgrun.saved.restore import open_only_run, open_saved
from pgrun.saved.rules import rules_of
from pgrun.saved.sharing import cores_for, played_ahead
from pgrun.saved.tasks import Changes, on_changed_task
from pgrun.saved.video import record
from pgrun.store.directory import existing, find_runs
from pgrun.store.run import Run
from pgrun.text import shown_path, spelled, typed_path


def evaluate(
    directory: str,
    tasks: Sequence[Changes],
    against: Sequence[str],
    episodes: int,
    greedy: bool,
    video: str | None,
    checkpoint: str | None,
    trust: bool,
) -> None:
    root, options = existing(directory), Options(episodes, greedy, checkpoint or "last")
    # A mistake in a rule or a task is refused once, and before any play.
    rules = rules_of(against)
    runs = runs_to_evaluate(root, trust)
    for changes in tasks:
        first = on_changed_task(open_saved(runs[0].path, "last", trust), changes)
        local_factory(first.run.settings.env.id)
    if video:
        if len(tasks) > 1:
            raise UsageError("--video records one task. Give each setting one value.")
        saved = open_only_run(root, options.checkpoint, trust)
        record(on_changed_task(saved, tasks[0]), greedy, typed_path(video))

    cores, failures = cores_for(runs, fresh_process=True), 0
    for index, changes in enumerate(tasks):
        evaluator = Evaluator(options, rules, changes, {run.path for run in runs if trust}, cores)
        results, failed = _save_each(evaluator, runs)
        typed = "".join(f", {key}={spelled(value)}" for key, value in changes.items())
        kind = "greedy" if greedy else "sampled"
        played = f"{episodes} episode{'s' * (episodes > 1)} with {kind} actions"
        print("\n" * bool(index) + f"{played}, from checkpoint {options.checkpoint}{typed}")
        print(describe(root, results, failed))
        failures = max(failures, len(failed))
    if failures:
        raise UsageError(f"{failures} of {len(runs)} runs could not be evaluated.")


def runs_to_evaluate(root: Path, trust: bool) -> list[Run]:
    runs = find_runs(root)
    # With no checkpoint at all, opening the first run gives the refusal.
    if ready := [run for run in runs if run.has_checkpoint]:
        for run in runs:
            if not run.has_checkpoint:
                print(f"Skipped {shown_path(run.path)}, which has no checkpoint.", file=sys.stderr)
    for run in ready or runs:
        check_trust(run.settings, run.path, trust)
    return ready or runs


def _save_each(evaluator: Evaluator, runs: Sequence[Run]) -> tuple[list[Evaluation], list[Path]]:
    results, failed, said = [], [], set()
    with contextlib.closing(played_ahead(evaluator, runs)) as played:
        for run, policy in played:
            try:
                results.append(evaluator(run, policy))
                results[-1].save()
            except (Exception, SystemExit) as error:
                if len(runs) == 1 and not isinstance(error, SystemExit):
                    raise
                message = str(error) if isinstance(error, UsageError) else traceback.format_exc()
                if message not in said:
                    print(message, file=sys.stderr)
                said.add(message)
                failed.append(run.path)
    return results, failed
