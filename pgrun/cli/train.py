"""`pgrun [-m] key=value ...`"""

import argparse
import math
from collections.abc import Sequence

import yaml
from hydra.core.plugins import Plugins
from hydra.core.utils import JobReturn, JobStatus
from hydra.types import RunMode
from omegaconf import DictConfig, OmegaConf

from pgrun.cli.compose import Composer, own_hydra_state, quote_paths, settings_of, task_tree
from pgrun.cli.destination import Destination
from pgrun.cli.hydra_internals import Callbacks, unresolved
from pgrun.cli.outcome import RunResult, conclude
from pgrun.config.schema import MAX_RUNS, to_dict
from pgrun.errors import UsageError
from pgrun.store.directory import find_runs
from pgrun.sweep.jobs import EnvCatalogue, Job, runs_of

# torch takes a second to import, so what needs it is imported only once the settings have passed.


def train(options: argparse.Namespace, fresh_process: bool) -> list[RunResult]:
    arguments = quote_paths(options.settings)
    with own_hydra_state():
        composer = Composer(options.config_dir, options.config_name)
        is_sweep = options.multirun or "hydra.mode=MULTIRUN" in arguments
        config = composer.compose(arguments, RunMode.MULTIRUN if is_sweep else RunMode.RUN)
        if is_sweep or config.hydra.mode == RunMode.MULTIRUN:
            return _sweep(composer, config, arguments, fresh_process)
        return _single_job(config, arguments, fresh_process)


def show_settings(options: argparse.Namespace) -> None:
    arguments = quote_paths(options.settings)
    with own_hydra_state():
        config = Composer(options.config_dir, options.config_name).compose(arguments)
        shown: dict[str, object] = {}
        if options.cfg != "hydra":
            shown |= to_dict(settings_of(task_tree(config), arguments))
        if options.cfg != "job":
            shown["hydra"] = OmegaConf.to_container(config.hydra, enum_to_str=True)
        print(yaml.safe_dump(shown, sort_keys=False, allow_unicode=True), end="")


def _single_job(
    config: DictConfig, arguments: Sequence[str], fresh_process: bool
) -> list[RunResult]:
    if not all(
        str(config.hydra[part]._target_).startswith("hydra_plugins.pgrun")
        for part in ("launcher", "sweeper")
    ):
        raise UsageError("Launchers and sweepers work only in a sweep. Add -m.")
    settings, envs = settings_of(task_tree(config), arguments), EnvCatalogue()
    with Destination(config, is_sweep=False) as destination:
        root = destination.root
        runs = runs_of([Job("", settings)], root, envs, alone=True)

        from pgrun.sweep.planning import check_devices
        from pgrun.sweep.progress import banner
        from pgrun.sweep.scheduler import train_runs
        from pgrun.system.processes import usable_cores

        check_devices(runs, envs)
        destination.accept(runs)
        callbacks, name = Callbacks(config), config.hydra.job.config_name
        callbacks.on_run_start(config=config, config_name=name)
        print(banner(runs, envs), flush=True)
        cores = usable_cores(settings.cores, fresh_process)
        train_runs(root, [run for run in runs if not run.is_finished], envs, cores)
        results = conclude(root, runs)
        returned = JobReturn(overrides=arguments, status=JobStatus.COMPLETED)
        returned.return_value = results
        callbacks.on_run_end(config=config, config_name=name, job_return=returned)
        return results


def _varied_keys(composer: Composer, config: DictConfig, arguments: Sequence[str]) -> list[str]:
    in_config = [
        f"{key}={value}" for key, value in (config.hydra.sweeper.get("params") or {}).items()
    ]
    latest = {
        o.get_key_element().lstrip("+"): o for o in map(composer.parse, [*in_config, *arguments])
    }
    swept = {key: override for key, override in latest.items() if override.is_sweep_override()}
    sizes = [
        sum(1 for _ in zip(override.sweep_iterator(), range(MAX_RUNS + 1), strict=False))
        for override in swept.values()
        if override.is_discrete_sweep()
    ]
    if 0 in sizes:
        raise UsageError("A swept setting has no values. Check its range or glob.")
    if math.prod(sizes) > MAX_RUNS and "Optuna" not in config.hydra.sweeper._target_:
        raise UsageError(f"That sweep has more than {MAX_RUNS:,} jobs, which is the limit.")
    return list(swept)


def _sweep(
    composer: Composer, config: DictConfig, arguments: Sequence[str], fresh_process: bool
) -> list[RunResult]:
    if unresolved(config.hydra.sweep, "subdir") != ".":
        raise UsageError(
            "hydra.sweep.subdir has no effect: pgrun names each run by its settings and seed."
        )
    varied = _varied_keys(composer, config, arguments)

    from pgrun.cli.launchers import cores_per_job, plugin_name, prepare_launch
    from pgrun.cli.task import LaunchedJobs, SweepTask, surviving_failures

    with Destination(config, is_sweep=True) as destination:
        root, hydra = destination.root, config.hydra
        launched = LaunchedJobs(root, cores_per_job(hydra.launcher))
        is_grid = plugin_name(hydra.sweeper) in ("PopulationSweeper", "BasicSweeper")
        task = SweepTask(composer, destination, launched, varied, not is_grid, fresh_process)
        task.hydra_arguments = list(hydra.overrides.hydra)
        context = prepare_launch(composer, config, arguments, root)
        context.callbacks.on_multirun_start(config=config, config_name=composer.config_name)
        sweeper = Plugins.instance().instantiate_sweeper(
            hydra_context=context, task_function=task, config=config
        )
        with surviving_failures(root) as note_failures:
            note_failures(sweeper.sweep(list(hydra.overrides.task)))
        results = conclude(root, task.runs or find_runs(root))
        context.callbacks.on_multirun_end(config=config, config_name=composer.config_name)
        return results
