"""Hydra's part in executing runs: its callbacks, its logging, and the launchers that send jobs away.

A job is the seeds of one point of a sweep. Another launcher is given each job's directories, and
wherever it puts the job, that calls `execute` on them.
"""

import contextlib
import copy
import dataclasses
import itertools
import os
import statistics
import traceback
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

from hydra.core.hydra_config import HydraConfig
from hydra.core.plugins import Plugins
from hydra.core.utils import JobReturn, JobStatus
from hydra.errors import HydraException
from hydra.types import HydraContext, RunMode
from omegaconf import DictConfig, OmegaConf, open_dict

from pgrun.config.command import Command, Override
from pgrun.config.compose import Composer, describe, own_hydra_state, resolving
from pgrun.config.hydra_internals import Callbacks, value_or_error
from pgrun.config.hydra_settings import start_logging
from pgrun.config.schema import to_dict
from pgrun.config.trees import Values, escaped
from pgrun.envs.catalogue import EnvCatalogue
from pgrun.messages import UsageError, notify
from pgrun.plugins.imports import guarded_path, open_working_directory
from pgrun.runner.execute import execute
from pgrun.runner.populations import check_devices
from pgrun.runner.results import RunResult
from pgrun.runner.resume import resume, with_present_code
from pgrun.store.directory import JOB_LOCK, holding
from pgrun.store.files import refuse_linked_folder
from pgrun.store.run import Run, read_run, run_paths, setting_folder
from pgrun.system.processes import with_variables

# For each plugin: a key, the plugin's own default, and the value that pgrun puts in its place.
_DEFAULTS: dict[str, list[tuple[str, Any, Any]]] = {
    "SlurmLauncher": [("launcher.max_num_timeout", 0, 100)],  # requeue at the time limit
    "RayLauncher": [
        ("launcher.ray.init.include_dashboard", None, False),
        # If the key is missing, the launcher adds a size. Ray refuses one when it joins a cluster,
        # which it does even without an address, after `ray start` on this machine.
        ("launcher.ray.init.object_store_memory", None, None),
    ],
    "OptunaSweeper": [
        ("sweeper.direction", "minimize", "maximize"),
        ("sweeper.max_failure_rate", 0.0, 1.0),  # a trial that diverges must not end the study
    ],
}


class Launcher:
    def __init__(self, composer: Composer, root: Path) -> None:
        self._composer, self._config, self._root = composer, composer.config, root
        hydra, typed = self._config.hydra, {override.key for override in composer.overrides}
        for node in (hydra.launcher, hydra.sweeper):
            for key, theirs, ours in _DEFAULTS.get(_plugin_name(node), []):
                value = OmegaConf.select(hydra, key)
                if getattr(value, "name", value) == theirs and f"hydra.{key}" not in typed:
                    OmegaConf.update(hydra, key, ours, force_add=True)
        hydra.sweep.dir = hydra.runtime.output_dir = escaped(str(root))
        hydra.mode = RunMode.MULTIRUN if composer.is_sweep else RunMode.RUN
        self.is_own = _plugin_name(hydra.launcher) == "PopulationLauncher"
        if self.is_own and (extra := [key for key in hydra.launcher if key != "_target_"]):
            raise UsageError(f"pgrun's own launcher has no setting {extra[0]}. Remove it.")
        if hydra.callbacks:
            open_working_directory()
        self._callbacks = Callbacks(self._config)
        self._batch_size = hydra.sweeper.get("max_batch_size")
        if self._batch_size == -1:
            self._batch_size = None
        if self._batch_size is not None and self._batch_size < 1:
            raise UsageError("hydra.sweeper.max_batch_size must be 1 or more, or null.")

    def check(self, runs: Sequence[Run], envs: EnvCatalogue) -> None:
        """Refuse what this launcher cannot do, before anything is written."""
        if not self.is_own:
            refuse_linked_folder(self._root / ".submitit")
        elif len({run.variables.get("CUDA_VISIBLE_DEVICES") for run in runs}) > 1:
            raise UsageError(
                "One process reads CUDA_VISIBLE_DEVICES only once. Sweep device=cuda:0,cuda:1 instead."
            )
        else:
            check_devices(runs, envs)

    def start(self) -> None:
        config, callbacks = self._config, self._callbacks
        if self.is_own:  # the others see to it themselves
            start_logging(config, self._composer.hydra_settings)
        begin = callbacks.on_multirun_start if self._composer.is_sweep else callbacks.on_run_start
        begin(config=config, config_name=config.hydra.job.config_name)

    def end(self, runs: Sequence[Run]) -> None:
        config, name = self._config, self._config.hydra.job.config_name
        if self._composer.is_sweep:
            self._callbacks.on_multirun_end(config=config, config_name=name)
        elif config.hydra.callbacks:
            returned = job_return(runs, _job_config(config, runs, self._facts(runs)))
            self._callbacks.on_run_end(config=config, config_name=name, job_return=returned)

    def execute(self, runs: Sequence[Run], envs: EnvCatalogue) -> None:
        jobs = jobs_of(runs)
        size = self._batch_size or len(jobs)
        for first in range(0, len(jobs), size):
            if self.is_own:
                self._execute_here(jobs[first : first + size], envs)
            else:
                self._send(jobs[first : first + size])

    def _facts(self, job: Sequence[Run]) -> Values:
        first = job[0]
        with resolving(self._config):
            facts = self._composer.facts_of_job(first.record.job, setting_folder(first.path))
        return facts | {"job.env_set": dict(first.variables)}

    def _execute_here(self, jobs: Sequence[Sequence[Run]], envs: EnvCatalogue) -> None:
        heard = jobs if self._config.hydra.callbacks else []  # their configs are slow to make
        configs = [_job_config(self._config, job, self._facts(job)) for job in heard]
        for config in configs:
            HydraConfig.instance().set_config(config)
            self._callbacks.on_job_start(config=config, task_function=execute)  # type: ignore[arg-type]
        execute(self._root, [run for job in jobs for run in job], envs)
        for job, config in zip(heard, configs, strict=True):
            HydraConfig.instance().set_config(config)
            self._callbacks.on_job_end(config=config, job_return=job_return(job, config))

    def _send(self, jobs: Sequence[Sequence[Run]]) -> None:
        config, directories = self._config, [[str(run.path) for run in job] for job in jobs]
        loader: Any = _JobLoader({str(job[0].path): self._facts(job) for job in jobs})
        names_code = config.hydra.callbacks or any(job[0].settings.imports() for job in jobs)
        task = _SentJob(
            self._root, _reserved_cores(config.hydra.launcher), os.getcwd() if names_code else None
        )
        # Launchers start jobs with `python -m`, which would import from the working directory.
        # Users' own code may start scripts that rely on that.
        with (
            surviving_failures(self._root),
            with_variables({} if names_code else {"PYTHONSAFEPATH": "1"}),
        ):
            context = HydraContext(config_loader=loader, callbacks=self._callbacks)
            launcher = Plugins.instance().instantiate_launcher(context, task, config)
            for returned in launcher.launch(directories, jobs[0][0].record.job):
                error = value_or_error(returned)
                if isinstance(error, Exception) and not isinstance(error, JobFailedError):
                    notify(f"The job {' '.join(returned.overrides or ())} failed: {error}")


def _plugin_name(node: DictConfig) -> str:
    return str(node._target_).rpartition(".")[2]


def _reserved_cores(launcher: DictConfig) -> int | None:
    """For each job. None, for all, if the launcher runs one job at a time."""
    if _plugin_name(launcher) == "BasicLauncher":
        return None
    reserved = launcher.get("cpus_per_task") or OmegaConf.select(launcher, "ray.remote.num_cpus")
    return max(int(reserved or 1), 1)


def jobs_of(runs: Sequence[Run]) -> list[list[Run]]:
    by_job = itertools.groupby(runs, lambda run: (setting_folder(run.path), run.record.job))
    return [list(job) for _, job in by_job]


def _job_config(of_command: DictConfig, job: Sequence[Run], facts: Values) -> DictConfig:
    """What Hydra shows callbacks of a job: its settings, and a `hydra` section."""
    config = copy.deepcopy(of_command)
    with open_dict(config):
        config.update(escaped(to_dict(job[0].settings)), num_seeds=len(job))
    describe(config, facts | {"job.directories": [str(run.path) for run in job]})
    return config


@dataclasses.dataclass
class _JobLoader:
    """In place of Hydra's loader, so that no launcher composes a job a second time."""

    facts: Mapping[str, Values]  # by a job's first directory

    def load_sweep_config(self, of_command: DictConfig, directories: Sequence[str]) -> DictConfig:
        job = [read_run(Path(directory)) for directory in directories]
        return _job_config(of_command, job, self.facts[directories[0]])


@dataclasses.dataclass
class _SentJob:
    """The task function, wherever a launcher has put it. A requeued job goes on from its checkpoints."""

    root: Path
    cores: int | None
    working_directory: str | None

    def __call__(self, _: DictConfig) -> float:
        hydra: Any = HydraConfig.get()
        runs, envs = [read_run(Path(path)) for path in hydra.job.directories], EnvCatalogue()
        lock = JOB_LOCK.format(runs[0].settings.seed)
        with holding(setting_folder(runs[0].path), lock), guarded_path():
            if self.working_directory:
                open_working_directory(self.working_directory)
            # The job may start long after it was planned.
            unfinished = [with_present_code(run, envs) for run in runs if not run.is_finished]
            for run in unfinished:
                run.write()
            execute(self.root, unfinished, envs, self.cores)
        return _score(runs)


class JobFailedError(Exception):
    pass


def _score(job: Sequence[Run]) -> float:
    """What a tuner maximises: the mean final return over the job's seeds."""
    returns = []
    for summary in (run.read_summary() for run in job):
        if summary.status != "finished" or summary.final_return is None:
            raise JobFailedError(f"Seed {summary.seed} {summary.status}. {summary.error or ''}")
        returns.append(summary.final_return)
    return statistics.fmean(returns)


def job_return(job: Sequence[Run], config: DictConfig | None = None) -> JobReturn:
    """What Hydra hands to a tuner, and with the job's `config`, to callbacks."""
    returned = JobReturn(status=JobStatus.COMPLETED)
    try:
        returned.return_value = _score(job)
    except JobFailedError as error:
        returned.return_value, returned.status = error, JobStatus.FAILED
    if config:
        returned.cfg = OmegaConf.masked_copy(config, [str(key) for key in config if key != "hydra"])
        returned.hydra_cfg = OmegaConf.masked_copy(config, "hydra")
        returned.overrides, returned.task_name = (
            list(config.hydra.overrides.task),
            config.hydra.job.name,
        )
        returned.working_dir = config.hydra.runtime.cwd
    return returned


@contextlib.contextmanager
def surviving_failures(root: Path) -> Iterator[None]:
    """If a plugin fails because some runs did, say so, and let the sweep be summed up all the same."""
    try:
        yield
    except UsageError:
        raise
    except HydraException as error:
        raise UsageError(" ".join(str(error).split())) from None
    except Exception as error:
        if type(error) is ConnectionError:  # Ray's word for a cluster that it cannot find
            raise UsageError(f"The launcher could not connect. {error}") from None
        if all(read_run(path).is_finished for path in run_paths(root)):
            raise
        traceback.print_exc()


def resume_with(
    for_hydra: Sequence[Override], root: Path, changes: Mapping[str, Any], trust: bool
) -> list[RunResult]:
    """`pgrun resume DIR hydra/launcher=...`"""
    with own_hydra_state():
        composer = Composer(Command(for_hydra, is_sweep=True))
        for key in composer.hydra_settings:
            if key.startswith(("run.", "sweep.", "sweeper")):
                raise UsageError(f"hydra.{key} has no effect on resume. Remove it.")
        if (launcher := Launcher(composer, root)).is_own:
            raise UsageError(
                "hydra.* settings on resume need another launcher, as in hydra/launcher=submitit_slurm."
            )
        return resume(root, changes, trust, launcher)
