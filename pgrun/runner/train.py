"""`pgrun [-m] key=value ...`"""

import argparse
import math
from collections.abc import Sequence
from typing import Any, cast

import yaml
from hydra.core.plugins import Plugins
from hydra.core.utils import env_override
from hydra.types import RunMode
from omegaconf import DictConfig, OmegaConf

from pgrun.caller import announce
from pgrun.cli.destination import Destination
from pgrun.cli.job_configs import JobConfigs
from pgrun.config.compose import (
    Composer,
    job_environment,
    literal,
    own_hydra_state,
    quote_paths,
    resolving,
    settings_of,
    task_tree,
)
from pgrun.config.hydra_internals import Callbacks, unresolved
from pgrun.config.hydra_settings import refuse_in_other_mode, start_logging
from pgrun.config.schema import MAX_RUNS, to_dict
from pgrun.errors import UsageError
from pgrun.runner.launchers import cores_per_job, job_return, plugin_name, prepare_launch
from pgrun.runner.plan import EnvCatalogue, Job, runs_of
from pgrun.runner.results import RunResult, conclude
from pgrun.store.directory import find_runs

# torch takes a second to import, so what needs it is imported only once the settings have passed.


def train(options: argparse.Namespace, fresh_process: bool) -> list[RunResult]:
    if options.resolve:
        raise UsageError("--resolve works only with --cfg, as in --cfg hydra --resolve.")
    arguments = quote_paths(options.settings)
    with own_hydra_state():
        composer = Composer(options.config_dir, options.config_name)
        is_sweep = options.multirun or "hydra.mode=MULTIRUN" in arguments
        config = composer.compose(arguments, RunMode.MULTIRUN if is_sweep else RunMode.RUN)
        is_sweep = is_sweep or config.hydra.mode == RunMode.MULTIRUN
        refuse_in_other_mode(config, composer.hydra_settings, arguments, is_sweep)
        return (_sweep if is_sweep else _single_job)(composer, config, arguments, fresh_process)


def show_settings(options: argparse.Namespace) -> None:
    arguments = quote_paths(options.settings)
    with own_hydra_state():
        composer = Composer(options.config_dir, options.config_name)
        if options.multirun and any(composer.parse(a).is_sweep_override() for a in arguments):
            raise UsageError("--cfg shows one job. Give each setting one value.")
        config = composer.compose(arguments)
        config.hydra.runtime.output_dir = literal(Destination(config, is_sweep=False).root)
        shown: dict[str, object] = {}
        if options.cfg != "hydra":
            shown |= to_dict(settings_of(task_tree(config), arguments))
        if options.cfg != "job":
            if options.resolve:
                with resolving(config):
                    OmegaConf.resolve(config.hydra)
            shown["hydra"] = OmegaConf.to_container(config.hydra, enum_to_str=True)
        print(yaml.safe_dump(shown, sort_keys=False, allow_unicode=True), end="")


def _single_job(
    composer: Composer, config: DictConfig, arguments: Sequence[str], fresh_process: bool
) -> list[RunResult]:
    destination, envs = Destination(config, is_sweep=False), EnvCatalogue()
    config.hydra.mode, config.hydra.runtime.output_dir = RunMode.RUN, literal(destination.root)
    settings_of(task_tree(config), arguments)  # refuse before any directory is made
    with destination:
        root = destination.root  # which has a suffix now, if another command took the name
        config.hydra.runtime.output_dir = literal(root)
        settings = settings_of(task_tree(config), arguments)
        with env_override(job_environment(config)):
            runs = runs_of([Job("", settings)], root, envs, alone=True)

            from pgrun.runner.execute import train_runs
            from pgrun.runner.populations import check_devices
            from pgrun.runner.progress import banner
            from pgrun.system.processes import usable_cores

            check_devices(runs, envs)
            callbacks, name = Callbacks(config), config.hydra.job.config_name
            destination.accept(runs)
            start_logging(config, composer.hydra_settings)
            callbacks.on_run_start(config=config, config_name=name)
            callbacks.on_job_start(config=config, task_function=cast(Any, train_runs))
            announce(banner(runs, envs))
            cores = usable_cores(settings.cores, fresh_process)
            train_runs(root, [run for run in runs if not run.is_finished], envs, cores)
        results = conclude(root, runs)
        if config.hydra.callbacks:
            returned = job_return(config, results)
            callbacks.on_job_end(config=config, job_return=returned)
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
        raise UsageError(
            f"That sweep has more than {MAX_RUNS:,} jobs, which is the limit. Sweep fewer values."
        )
    return list(swept)


def _sweep(
    composer: Composer, config: DictConfig, arguments: Sequence[str], fresh_process: bool
) -> list[RunResult]:
    varied = _varied_keys(composer, config, arguments)

    from pgrun.cli.launched import LaunchedJobs, surviving_failures
    from pgrun.cli.task import SweepTask

    with Destination(config, is_sweep=True, varied=varied) as destination:
        root, hydra = destination.root, config.hydra
        context = prepare_launch(composer, config, arguments, root)
        task = SweepTask(
            JobConfigs(composer, config, varied),
            destination,
            LaunchedJobs(root, cores_per_job(hydra.launcher)),
            context.callbacks if hydra.callbacks else None,
            varied,
            numbered=plugin_name(hydra.sweeper) not in ("PopulationSweeper", "BasicSweeper"),
            fresh_process=fresh_process,
        )
        if plugin_name(hydra.launcher) == "PopulationLauncher":  # the others see to it themselves
            start_logging(config, composer.hydra_settings)
        context.callbacks.on_multirun_start(config=config, config_name=composer.config_name)
        with surviving_failures(root) as note_failures:
            sweeper = Plugins.instance().instantiate_sweeper(
                hydra_context=context, task_function=task, config=config
            )
            # Unresolved, since each job resolves them against its own values.
            note_failures(sweeper.sweep(unresolved(hydra.overrides, "task")))
        results = conclude(root, task.runs or find_runs(root), task.swept)
        context.callbacks.on_multirun_end(config=config, config_name=composer.config_name)
        return results
