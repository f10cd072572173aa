"""`pgrun resume DIR [episodes=N] [device=cpu] [hydra/launcher=...]`"""

import argparse
import itertools
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import yaml

from pgrun.cli.compose import Composer, own_hydra_state, settings_of
from pgrun.cli.outcome import RunResult, conclude
from pgrun.config.checks import check
from pgrun.config.imports import check_trust
from pgrun.config.schema import BUDGETS, defining_values, to_dict
from pgrun.errors import UsageError
from pgrun.store import directory
from pgrun.store.checkpoint import read_checkpoint
from pgrun.store.logs import check_logs
from pgrun.store.run import CONFIG, Run
from pgrun.store.settings_text import differing_keys
from pgrun.sweep.jobs import EnvCatalogue

_CHANGEABLE = (*BUDGETS, "stop_at", "device", "cores", "checkpoint_seconds", "plot")


def resume(options: argparse.Namespace) -> list[RunResult]:
    root = directory.existing(options.directory)
    for_hydra = [a for a in options.settings if a.lstrip("+").startswith(("hydra/", "hydra."))]
    arguments = [argument for argument in options.settings if argument not in for_hydra]
    changes = _changes(arguments)
    if not directory.holds_work(root):
        raise UsageError(f"{root} holds no pgrun run.")

    with directory.holding(root):
        directory.refuse_if_live(root)
        directory.finish_laying_out(root)
        before = directory.find_runs(root)
        runs = [
            Run(run.path, settings_of(to_dict(run.settings) | changes, arguments)) for run in before
        ]
        unfinished, envs = [run for run in runs if not run.is_finished], EnvCatalogue()
        if changes.keys() & BUDGETS:
            for old, new in zip(before, runs, strict=True):
                _refuse_smaller_budget(old, new)
        for run in unfinished:
            check_trust(run.settings, run.path, options.trust)
            check(run.settings, envs(run.settings))
            _check_checkpoint(run)

        if unfinished:
            from pgrun.sweep.planning import check_devices
            from pgrun.sweep.progress import banner
            from pgrun.sweep.scheduler import train_runs
            from pgrun.system.processes import usable_cores

            if not for_hydra:
                check_devices(unfinished, envs)
            # The finished too, or a report would tell them apart. This also updates the format.
            directory.lay_out(root, runs if changes else unfinished)
            print(banner(unfinished, envs), flush=True)
            if for_hydra:
                _launch(root, unfinished, for_hydra)
            else:
                cores = usable_cores(unfinished[0].settings.cores, fresh_process=True)
                train_runs(root, unfinished, envs, cores)
        else:
            print(
                "Every run has finished. To train further, give a larger budget, such as episodes=N."
            )
        return conclude(root, runs)


def _changes(arguments: Sequence[str]) -> dict[str, Any]:
    changes = {}
    for argument in arguments:
        key, _, value = argument.partition("=")
        if key not in _CHANGEABLE:
            raise UsageError(
                f"Resuming cannot change {key}. It can change {', '.join(_CHANGEABLE)}."
            )
        try:
            changes[key] = yaml.safe_load(value)
        except yaml.YAMLError:
            changes[key] = value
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


def _launch(root: Path, runs: Sequence[Run], arguments: Sequence[str]) -> None:
    """One job for the seeds of each setting."""
    from hydra.core.plugins import Plugins
    from hydra.types import RunMode

    from pgrun.cli.launchers import cores_per_job, plugin_name, prepare_launch
    from pgrun.cli.task import LaunchedJobs, ResumeTask, surviving_failures

    jobs = [list(group) for _, group in itertools.groupby(runs, lambda run: run.path.parent)]
    with own_hydra_state():
        composer = Composer()
        config = composer.compose(arguments, RunMode.MULTIRUN)
        if plugin_name(config.hydra.launcher) == "PopulationLauncher":
            raise UsageError(
                "Hydra's settings need another launcher, as in hydra/launcher=submitit_slurm."
            )
        task = ResumeTask(LaunchedJobs(root, cores_per_job(config.hydra.launcher)), jobs)
        context = prepare_launch(composer, config, arguments, root)
        launcher = Plugins.instance().instantiate_launcher(context, task, config)
        with surviving_failures(root) as note_failures:
            note_failures(launcher.launch([[f"+resumed_job={job}"] for job in range(len(jobs))], 0))
