"""`pgrun resume`: open a directory's runs, apply the changes, and execute them."""

import dataclasses
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any, Protocol

from msgspec.structs import replace

from pgrun.config.checks import check
from pgrun.config.schema import BUDGETS, Budget, parse_settings, to_dict
from pgrun.envs.catalogue import EnvCatalogue
from pgrun.messages import UsageError, announce, notify
from pgrun.plugins.digests import CODE, DATA, Digests, check_variables, learner_digests
from pgrun.plugins.imports import check_trust
from pgrun.runner.execute import execute
from pgrun.runner.plan import with_origins
from pgrun.runner.populations import check_devices
from pgrun.runner.progress import banner
from pgrun.runner.results import RunResult, conclude
from pgrun.store import backup, directory
from pgrun.store.checkpoint import read_checkpoint
from pgrun.store.directory import holding, refuse_if_live
from pgrun.store.files import StorageError
from pgrun.store.logs import logs_at
from pgrun.store.results import list_earlier_results
from pgrun.store.run import CHECKPOINT, CONFIG, SUMMARY, EarlierBudget, Run, read_run
from pgrun.text import for_shell, shown_path, spelled

_CHANGEABLE = (*BUDGETS, "stop_at", "device", "cores", "checkpoint_seconds", "plot")


class Executor(Protocol):
    """Where the runs train, if that is not simply here."""

    def check(self, runs: Sequence[Run], envs: EnvCatalogue) -> None: ...

    def execute(self, runs: Sequence[Run], envs: EnvCatalogue) -> None: ...


def resume(
    root: Path, changes: Mapping[str, Any], trust: bool, launcher: Executor | None = None
) -> list[RunResult]:
    for key in changes.keys() - _CHANGEABLE:
        raise UsageError(f"Resuming cannot change {key}. It can change {', '.join(_CHANGEABLE)}.")
    if not directory.holds_work(root):
        raise UsageError(f"{root} holds no pgrun run.")
    with holding(root):
        refuse_if_live(root)
        directory.finish_laying_out(root)
        before, envs = directory.find_runs(root), EnvCatalogue()
        runs = {run.path: _with_changes(run, changes) for run in before}
        unfinished = [run for run in runs.values() if not run.is_finished]
        if not unfinished:
            announce(
                "Every run has finished. To train further, give a larger budget, such as episodes=N."
            )
            return conclude(root, before, _end_backups(before))

        for run in unfinished:
            check_trust(run.settings, run.path, trust)
        unfinished = with_origins([checked_for_resume(run, envs) for run in unfinished], envs)
        runs |= {run.path: run for run in unfinished}
        (launcher.check if launcher else check_devices)(unfinished, envs)

        for folder in {root, *runs}:
            list_earlier_results(folder)
        try:
            _back_up(before, unfinished)
            # The finished too, or a report would tell them apart. This also updates the format.
            directory.lay_out(root, list(runs.values()) if changes else unfinished)
            announce(banner(unfinished, envs))
            _explain_rate(before, runs)
            if launcher:
                launcher.execute(unfinished, envs)
            else:
                execute(root, unfinished, envs)
        except Exception as error:
            refuse_if_live(root)  # a launcher's jobs may have outlived it
            if _end_backups(unfinished) and isinstance(
                error, StorageError
            ):  # which ends with a command
                again = (f"{key}={spelled(value)}" for key, value in changes.items())
                raise UsageError(f"{error} {for_shell(*again)}") from None
            raise
        undone = _end_backups(unfinished)
        if changes and len(undone) == len(unfinished):  # nothing came of them, so no run keeps them
            directory.lay_out(root, [run for run in before if run.path not in undone])
        return conclude(root, list(map(read_run, runs)) if undone else list(runs.values()), undone)


def _with_changes(run: Run, changes: Mapping[str, Any]) -> Run:
    if not changes:
        return run
    tree = to_dict(run.settings)
    if any(changes.get(unit) for unit in BUDGETS):  # which replaces the whole budget
        tree |= dict.fromkeys(BUDGETS)
    settings, summary = parse_settings(tree | dict(changes)), run.read_summary()
    for unit, amount in settings.budget.items():
        if amount < min(reached := getattr(summary, unit), run.settings.budget.get(unit, reached)):
            raise UsageError(
                f"{unit}={amount} is a total, and {run.path} has already reached {reached}."
            )
    changed = dataclasses.replace(run, settings=settings)
    return (
        _with_earlier_budget(changed, run.settings.budget, run.is_finished)
        if summary.episodes
        else changed
    )


def _with_earlier_budget(run: Run, earlier: Budget, was_spent: bool) -> Run:
    """With a record of the budget that it has trained under, if that was another."""
    budgets = run.record.earlier_budgets
    if earlier in (run.settings.budget, *(one.budget for one in budgets)):
        return run
    record = replace(run.record, earlier_budgets=[*budgets, EarlierBudget(earlier, was_spent)])
    return dataclasses.replace(run, record=record)


def _explain_rate(before: Sequence[Run], now: Mapping[Path, Run]) -> None:
    for earlier in before:
        run, summary = now[earlier.path], earlier.read_summary()
        if (
            run.settings.follows_budget
            and run.record.earlier_budgets != earlier.record.earlier_budgets
        ):
            used = max(
                getattr(summary, unit) / amount for unit, amount in run.settings.budget.items()
            )
            what = (
                f"Each schedule now follows the new budget, and goes on from {used:.0%} of its way"
            )
            if run.settings.lr_decay and not run.settings.schedule.lr:
                left = f"it goes on from {max(1 - used, 0):.0%} of its first value"
                what = f"With lr_decay, the rate now follows the new budget: {left}"
            notify(
                f"{what}. Such a run differs from one that had this budget from the start, "
                "so reports give it a row of its own."
            )
            return


def checked_for_resume(run: Run, envs: EnvCatalogue) -> Run:
    """A run that was laid out earlier, checked, and with its record brought up to date."""
    check_variables(run.record.task, run.path)
    env, summary = envs(run.settings.env, run.variables), run.read_summary()
    check(run.settings, env)
    checkpoint = read_checkpoint(run.path) if run.has_checkpoint else None
    logs_at(run.path, checkpoint)  # which refuses logs that do not fit it
    if checkpoint:
        then, now = checkpoint.settings.values(), run.settings.values()
        for key in checkpoint.settings.differences(run.settings):
            if key not in _CHANGEABLE:
                raise UsageError(
                    f"{run.path / CONFIG} has {key}={now.get(key)}, but the checkpoint was trained with "
                    f"{key}={then.get(key)}. Undo the edit, or start a new run."
                )
        # The budget may have been edited in config.yaml.
        run = _with_earlier_budget(run, checkpoint.settings.budget, summary.status == "finished")
    elif summary.episodes and summary.status != "failed":  # a failed run may never have had one
        raise UsageError(
            f"{run.path} has trained for {summary.episodes:,} episodes, but its {CHECKPOINT} is gone. "
            f"Restore it, or delete {SUMMARY} too, to train from the start and replace the logs."
        )
    return _with_digests(run, env.digests, learner_digests(run.settings, env.digests))


def with_present_code(run: Run, envs: EnvCatalogue) -> Run:
    """Not its files, which an earlier job of the same sweep may have written to."""
    check(run.settings, env := envs(run.settings.env))
    task, learner = (
        {key: digest for key, digest in digests.items() if key.startswith(CODE)}
        for digests in (env.digests, learner_digests(run.settings, env.digests))
    )
    return _with_digests(run, task, learner)


def _with_digests(run: Run, task: Digests, learner: Digests) -> Run:
    """A run that has started keeps each version that it has trained with."""
    record, changes = run.record, list(run.record.changes)
    earlier = record.task | record.learner if run.has_checkpoint else {}

    def continued(key: str, digest: str) -> str:
        if (versions := earlier.get(key, digest)).endswith(digest):
            return versions
        name = key.removeprefix(CODE).removeprefix(DATA)
        changes.append(f"{name} changed after episode {run.read_summary().episodes}")
        notify(
            f"The {'code' if key.startswith(CODE) else 'data'} of {name} has changed since the checkpoint. "
            "Training goes on with the new version, and summary.json records that."
        )
        return f"{versions}>{digest}"

    def updated(recorded: Digests, present: Digests) -> Digests:
        """A file that was not there at first is one that the run itself writes."""
        tracked = [key for key in present if key in recorded or key.startswith(CODE)]
        return recorded | {key: continued(key, present[key]) for key in tracked}

    task, learner = updated(record.task, task), updated(record.learner, learner)
    return dataclasses.replace(
        run, record=replace(record, task=task, learner=learner, changes=changes)
    )


def _back_up(before: Sequence[Run], unfinished: Sequence[Run]) -> None:
    """A backup outlasts an interruption, since the resume after that may still fail."""
    extended = {run.path for run in unfinished}
    for run in before:
        if run.path not in extended or run.read_summary().status != "finished":
            continue
        if run.is_finished or not backup.exists(run.path):
            backup.make(run.path)


def _end_backups(runs: Sequence[Run]) -> dict[Path, str]:
    """Discard each, or restore it if the run failed or trained no further. Gives what went wrong."""
    undone = {}
    for run in runs:
        if not backup.exists(run.path):
            continue
        summary = run.read_summary()
        if run.is_finished:
            backup.discard(run.path)
        elif summary.status == "failed" or not backup.has_trained_since(run.path):
            attempt = backup.restore(run.path)
            kept = f", and the further training is in {shown_path(attempt)}" if attempt else ""
            reason = (summary.error or "It did not train").rstrip(".")
            undone[run.path] = (
                f"{reason}. The run was restored to its earlier, finished state{kept}."
            )
    return undone
