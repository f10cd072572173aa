"""Hydra's task functions: what a launcher calls for each job, or pgrun's own for a whole batch."""

import copy
import dataclasses
import itertools
from collections import defaultdict
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

from hydra.core.hydra_config import HydraConfig
from hydra.core.utils import JobReturn, JobStatus, env_override
from omegaconf import DictConfig, OmegaConf, read_write

from pgrun.caller import announce
from pgrun.cli.destination import Destination
from pgrun.cli.job_configs import JobConfigs, SweptJob
from pgrun.cli.launched import JobFailedError, LaunchedJobs, score
from pgrun.config.compose import literal, settings_of
from pgrun.config.hydra_internals import Callbacks, unresolved, value_or_error
from pgrun.config.schema import MAX_RUNS
from pgrun.errors import UsageError
from pgrun.plugins.digests import JOB_VARIABLES
from pgrun.plugins.imports import working_directory_importable
from pgrun.runner.execute import train_runs
from pgrun.runner.launchers import job_return
from pgrun.runner.plan import EnvCatalogue, Job, job_name, runs_of
from pgrun.runner.populations import check_devices
from pgrun.runner.progress import banner
from pgrun.store.run import Run
from pgrun.system.processes import Cores, usable_cores

Variables = tuple[tuple[str, str], ...]  # a job's hydra.job.env_set


@dataclasses.dataclass
class _CheckedJob:
    swept: SweptJob
    job: Job
    variables: Variables
    values: dict[str, Any]  # of the varied keys
    runs: list[Run] = dataclasses.field(default_factory=list)


class SweepTask:
    """Other launchers pickle this, without the parts that only the launching process needs."""

    def __init__(
        self,
        configs: JobConfigs,
        destination: Destination,
        launched: LaunchedJobs,
        callbacks: Callbacks | None,
        varied: Sequence[str],
        numbered: bool,
        fresh_process: bool,
    ) -> None:
        self._configs, self._destination, self._callbacks = configs, destination, callbacks
        self._launched, self._varied = launched, list(varied)
        self._numbered, self._fresh_process = numbered, fresh_process
        # The same id may make another environment under other variables.
        self._envs: dict[Variables, EnvCatalogue] = defaultdict(EnvCatalogue)
        self._checked: dict[int, _CheckedJob] = {}
        self.runs: list[Run] = []
        self.swept: dict[Path, dict[str, Any]] = {}  # by run

    def __getstate__(self) -> dict[str, Any]:
        return {key: vars(self)[key] for key in ("_launched", "_varied", "_numbered")}

    def _name(self, arguments: Sequence[str], number: int) -> str:
        if self._numbered:  # a tuner's values have too many digits for a name, and may repeat
            return job_name([("trial", f"{number:03}")])
        typed = dict(argument.lstrip("+").partition("=")[::2] for argument in arguments)
        return job_name([(k, typed[k]) for k in self._varied if k not in ("seed", "num_seeds")])

    def __call__(self, config: DictConfig) -> float:
        hydra: Any = HydraConfig.get()
        arguments, root = unresolved(hydra.overrides, "task"), self._launched.root
        name = self._name(arguments, hydra.job.num)
        (root / name).mkdir(exist_ok=True)
        with read_write(hydra):
            hydra.runtime.output_dir = literal(root / name)
        # Hydra has set these already, but any that name the directory have changed since.
        written = unresolved(hydra.job, "env_written")
        moved = {k: hydra.job.env_set[k] for k in written if "runtime.output_dir" in written[k]}
        with env_override(moved | {JOB_VARIABLES: " ".join(hydra.job.env_set)}):
            tree: Any = OmegaConf.to_container(config, resolve=True)
            job = Job(name, settings_of(tree, arguments))
            with working_directory_importable(self._launched.working_directory):
                runs = runs_of([job], root, EnvCatalogue(), alone=False)
            return self._launched.train(runs)

    def prepare(self, jobs: Sequence[Sequence[str]], first_number: int, trains_here: bool) -> None:
        """Check every job, and only then write anything."""
        root = self._launched.root
        checked = [self._check(job, number) for number, job in enumerate(jobs, first_number)]
        groups = _grouped(checked, lambda job: job.variables)
        if trains_here and len({dict(v).get("CUDA_VISIBLE_DEVICES") for v in groups}) > 1:
            raise UsageError(
                "One process reads CUDA_VISIBLE_DEVICES only once. Sweep device=cuda:0,cuda:1 instead."
            )
        banners = []
        for variables, group in groups.items():
            with env_override(dict(variables)):
                envs = self._envs[variables]
                runs = runs_of([job.job for job in group], root, envs, alone=False)
                if trains_here:
                    check_devices(runs, envs)
                banners.append(banner(runs, envs))
            remaining = iter(runs)
            for job in group:
                job.runs = list(itertools.islice(remaining, job.job.settings.num_seeds))
        runs = [run for job in checked for run in job.runs]
        if len(groups) > 1 and not len(runs) == len({run.path for run in runs}) <= MAX_RUNS:
            raise UsageError(
                f"A seed would run twice, or there are over {MAX_RUNS:,} runs. "
                "Remove repeated values, or use fewer values or seeds."
            )
        self._destination.accept(runs)
        if not self.runs:
            announce("\n".join(dict.fromkeys(banners)))
        self.runs += runs
        self.swept |= {run.path: job.values for job in checked for run in job.runs}
        self._checked |= {job.swept.number: job for job in checked}

    def _check(self, arguments: Sequence[str], number: int) -> _CheckedJob:
        name = self._name(arguments, number)
        swept = SweptJob(arguments, number, self._launched.root / name)
        tree, variables = self._configs.resolve(swept)
        job, values = Job(name, settings_of(tree, arguments)), self._configs.varied(swept, tree)
        return _CheckedJob(swept, job, tuple(variables.items()), values)

    def train_together(self, jobs: Sequence[Sequence[str]], first_number: int) -> list[JobReturn]:
        if first_number not in self._checked:
            self.prepare(jobs, first_number, trains_here=True)
        checked = [self._checked[first_number + index] for index in range(len(jobs))]
        # Variables belong to the whole process, so jobs that differ in them take turns.
        groups = _grouped(checked, lambda job: (job.variables, job.job.settings.cores))
        for (variables, cores), group in groups.items():
            with env_override(dict(variables)):
                self._train(group, self._envs[variables], usable_cores(cores, self._fresh_process))
        return [_returned(job) for job in checked]

    def _train(self, jobs: Sequence[_CheckedJob], envs: EnvCatalogue, cores: Cores) -> None:
        if self._callbacks:
            for job in jobs:
                self._callbacks.on_job_start(config=self._own_config(job), task_function=self)
        runs = [run for job in jobs for run in job.runs if not run.is_finished]
        train_runs(self._launched.root, runs, envs, cores)
        if self._callbacks:
            for job in jobs:
                config = self._own_config(job)
                returned = job_return(config, value_or_error(_returned(job)))
                self._callbacks.on_job_end(config=config, job_return=returned)

    def _own_config(self, job: _CheckedJob) -> DictConfig:
        config = copy.deepcopy(self._configs.config(job.swept))
        HydraConfig.instance().set_config(config)
        return config


def _grouped(
    jobs: Sequence[_CheckedJob], key: Callable[[_CheckedJob], Any]
) -> dict[Any, list[_CheckedJob]]:
    groups = defaultdict(list)
    for job in jobs:
        groups[key(job)].append(job)
    return groups


def _returned(job: _CheckedJob) -> JobReturn:
    result = JobReturn(overrides=job.swept.arguments, status=JobStatus.COMPLETED)
    try:
        result.return_value = score(job.runs)
    except JobFailedError as error:
        result.return_value, result.status = error, JobStatus.FAILED
    return result
