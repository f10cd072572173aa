"""`pgrun resume DIR [episodes=N] [device=cpu] [hydra/launcher=...]`"""

import argparse
import contextvars
import dataclasses
import sys
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

from hydra.core.utils import env_override

from pgrun.config.checks import check
from pgrun.config.compose import literal, typed_settings
from pgrun.config.schema import BUDGETS, defining_values, to_dict
from pgrun.errors import UsageError
from pgrun.plugins.digests import check_variables
from pgrun.plugins.imports import check_trust
from pgrun.runner import study
from pgrun.runner.plan import EnvCatalogue
from pgrun.runner.results import RunResult, conclude
from pgrun.store import backup, directory
from pgrun.store.checkpoint import read_checkpoint
from pgrun.store.files import refuse_linked_folder
from pgrun.store.logs import check_logs, refuse_linked_logs
from pgrun.store.results import list_earlier_results
from pgrun.store.run import CONFIG, Run, differing_keys, read_run
from pgrun.text import for_shell, say, shown_path

_CHANGEABLE = (*BUDGETS, "stop_at", "device", "cores", "checkpoint_seconds", "plot")


def resume(options: argparse.Namespace) -> list[RunResult]:
    root = directory.existing(options.directory)
    for_hydra = [a for a in options.settings if a.lstrip("+").startswith(("hydra/", "hydra."))]
    arguments = [argument for argument in options.settings if argument not in for_hydra]
    changes = _changes(arguments)
    if not directory.holds_work(root):
        raise UsageError(f"{root} holds no pgrun run.")
    if not changes and (command := study.unfinished_command(root)):
        if options.trust:
            return _continue_study(root, [*command, *for_hydra])
        say(
            "This finishes only the trials that have started. For the rest, add --trust, which runs the "
            f"command in {shown_path(root / study.RECORD)} and any code that it names."
        )

    with directory.holding(root):
        directory.refuse_if_live(root)
        directory.finish_laying_out(root)
        before = directory.find_runs(root)
        runs = [
            Run(run.path, typed_settings(to_dict(run.settings) | changes, arguments))
            for run in before
        ]
        unfinished, envs = [run for run in runs if not run.is_finished], EnvCatalogue()
        if changes.keys() & BUDGETS:
            for old, new in zip(before, runs, strict=True):
                _refuse_smaller_budget(old, new)
        for run in unfinished:
            check_trust(run.settings, run.path, options.trust)
            check_variables(run.read_summary().sources, run.path)
            check(run.settings, envs(run.settings))
            refuse_linked_logs(run.path)
            _check_checkpoint(run)

        if not unfinished:
            say(
                "Every run has finished. To train further, give a larger budget, such as episodes=N."
            )
            _settle(runs)
            return conclude(root, runs)

        from pgrun.runner.populations import check_devices
        from pgrun.runner.progress import resume_command

        if for_hydra:
            refuse_linked_folder(root / ".submitit")
        else:
            check_devices(unfinished, envs)
        for folder in {root, *(run.path for run in runs)}:
            list_earlier_results(folder)
        try:
            _back_up(before, unfinished)
            # The finished too, or a report would tell them apart. This also updates the format.
            directory.lay_out(root, runs if changes else unfinished)
            _train(root, unfinished, envs, for_hydra)
        except Exception as error:
            directory.refuse_if_live(root)  # a launcher's jobs may have outlived it
            if _settle(unfinished) and str(error).endswith(resume_command(root)):
                raise UsageError(f"{error} {for_shell(*arguments)}") from None
            raise
        undone = _settle(unfinished)
        if changes and len(undone) == len(unfinished):  # nothing came of them, so no run keeps them
            runs = before
            directory.lay_out(root, [run for run in before if run.path not in undone])
        return _conclude(root, runs, undone)


def _continue_study(root: Path, arguments: Sequence[str]) -> list[RunResult]:
    from pgrun.cli.options import train_parser
    from pgrun.runner.train import train

    with directory.holding(root):
        directory.refuse_if_live(root)
    options = train_parser().parse_intermixed_args([*arguments, f"output_dir={literal(root)}"])
    context = contextvars.copy_context()
    context.run(study.is_resuming.set, True)
    return context.run(train, options, fresh_process=True)


def _train(root: Path, runs: Sequence[Run], envs: EnvCatalogue, for_hydra: Sequence[str]) -> None:
    from pgrun.runner.execute import train_runs
    from pgrun.runner.progress import banner
    from pgrun.system.processes import usable_cores

    say(banner(runs, envs))
    if for_hydra:
        from pgrun.cli.launched import resume_with_launcher

        # Launchers start jobs with `python -m`, which would import from the working directory.
        # Users' own code may start scripts that rely on that.
        is_trusted = any(run.settings.imports() for run in runs)
        with env_override({} if is_trusted else {"PYTHONSAFEPATH": "1"}):
            resume_with_launcher(root, runs, for_hydra)
    else:
        train_runs(root, runs, envs, usable_cores(runs[0].settings.cores, fresh_process=True))


def _back_up(before: Sequence[Run], unfinished: Sequence[Run]) -> None:
    """A backup outlasts an interruption, since the resume after that may still fail."""
    extended = {run.path for run in unfinished}
    for run in before:
        if run.path not in extended or run.read_summary().status != "finished":
            continue
        if run.is_finished or not backup.exists(run.path):
            backup.make(run.path)


def _settle(runs: Sequence[Run]) -> dict[Path, str]:
    """Put back each finished run that then failed, or trained no further. Gives what went wrong."""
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


def _conclude(root: Path, runs: Sequence[Run], undone: Mapping[Path, str]) -> list[RunResult]:
    results = conclude(root, [read_run(run.path) if run.path in undone else run for run in runs])
    for path, error in undone.items():
        print(f"FAILED {shown_path(path)}: {error}", file=sys.stderr)
    return [
        dataclasses.replace(result, status="failed", error=undone[result.directory])
        if result.directory in undone
        else result
        for result in results
    ]


def _changes(arguments: Sequence[str]) -> dict[str, Any]:
    changes = {}
    for argument in arguments:
        key, _, value = argument.partition("=")
        if key not in _CHANGEABLE:
            raise UsageError(
                f"Resuming cannot change {key}. It can change {', '.join(_CHANGEABLE)}."
            )
        changes[key] = None if value.lower() in ("null", "") else value  # the schema reads the rest
    return changes


def _refuse_smaller_budget(old: Run, new: Run) -> None:
    summary = old.read_summary()
    for kind in BUDGETS:
        budget, reached = getattr(new.settings, kind), getattr(summary, kind)
        if budget and budget < min(reached, getattr(old.settings, kind) or reached):
            raise UsageError(
                f"{kind}={budget} is a total, and {old.path} has already reached {reached}."
            )


def _check_checkpoint(run: Run) -> None:
    if not run.has_checkpoint:
        return
    checkpoint = read_checkpoint(run.path)
    check_logs(run.path, checkpoint)
    then, now = defining_values(checkpoint.settings), defining_values(run.settings)
    for key in differing_keys(checkpoint.settings, run.settings):
        if key not in _CHANGEABLE:
            raise UsageError(
                f"{run.path / CONFIG} has {key}={now.get(key)}, but the checkpoint was trained with "
                f"{key}={then.get(key)}. Undo the edit, or start a new run."
            )
