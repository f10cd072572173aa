"""Hydra's task functions: what a launcher calls for each job, or pgrun's own for a whole batch."""

import contextlib
import dataclasses
import os
import statistics
import sys
import traceback
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from typing import Any

from hydra.core.hydra_config import HydraConfig
from hydra.core.utils import JobReturn, JobStatus
from hydra.errors import HydraException
from omegaconf import DictConfig, OmegaConf

from pgrun.cli.compose import Composer, settings_of
from pgrun.cli.destination import Destination
from pgrun.cli.hydra_internals import value_or_error
from pgrun.config.imports import working_directory_importable
from pgrun.config.schema import Settings
from pgrun.errors import UsageError
from pgrun.store.directory import JOB_LOCK, holding
from pgrun.store.run import CONFIG, Run, read_run, run_paths
from pgrun.sweep.jobs import EnvCatalogue, Job, job_name, runs_of
from pgrun.sweep.planning import check_devices
from pgrun.sweep.progress import banner
from pgrun.sweep.scheduler import train_runs
from pgrun.system.processes import usable_cores


class JobFailedError(Exception):
    pass


def score(runs: Sequence[Run]) -> float:
    """What a tuner maximises: the mean final return over the job's seeds."""
    returns = []
    for summary in (run.read_summary() for run in runs):
        if summary.status != "finished" or summary.final_return is None:
            raise JobFailedError(f"Seed {summary.seed} {summary.status}. {summary.error or ''}")
        returns.append(summary.final_return)
    return statistics.fmean(returns)


@contextlib.contextmanager
def surviving_failures(root: Path) -> Iterator[Callable[[Any], None]]:
    """Report what went wrong outside training, then let the sweep be summed up all the same.

    Yields a function that takes the launcher's results.
    """

    def note_failures(results: Any) -> None:
        for result in results or ():
            error = value_or_error(result)
            if isinstance(error, Exception) and not isinstance(error, JobFailedError):
                print(f"The job {' '.join(result.overrides)} failed: {error}", file=sys.stderr)

    try:
        yield note_failures
    except UsageError:
        raise
    except HydraException as error:
        raise UsageError(" ".join(str(error).split())) from None
    except Exception:
        if all(read_run(path).is_finished for path in run_paths(root)):
            raise
        traceback.print_exc()


@dataclasses.dataclass
class LaunchedJobs:
    """Trains one job wherever a launcher has put it. A requeued job goes on from its checkpoints."""

    root: Path
    cores: int | None
    working_directory: str = dataclasses.field(default_factory=os.getcwd)

    def train(self, runs: list[Run]) -> float:
        first = runs[0]
        folder = first.path if first.path == self.root else first.path.parent
        with holding(folder, JOB_LOCK.format(first.settings.seed)):
            for run in runs:
                if not (run.path / CONFIG).exists():
                    run.write_config()
            cores = usable_cores(first.settings.cores or self.cores, fresh_process=False)
            with working_directory_importable(self.working_directory):
                train_runs(self.root, [r for r in runs if not r.is_finished], EnvCatalogue(), cores)
        return score(runs)


@dataclasses.dataclass
class ResumeTask:
    launched: LaunchedJobs
    jobs: list[list[Run]]

    def __call__(self, config: DictConfig) -> float:
        return self.launched.train(self.jobs[config.resumed_job])


class SweepTask:
    """Other launchers pickle this, without the parts that only the launching process needs."""

    def __init__(
        self,
        composer: Composer,
        destination: Destination,
        launched: LaunchedJobs,
        varied: Sequence[str],
        numbered: bool,
        fresh_process: bool,
    ) -> None:
        self._composer, self._destination, self._envs = composer, destination, EnvCatalogue()
        self._launched, self._varied = launched, list(varied)
        self._numbered, self._fresh_process = numbered, fresh_process
        self.hydra_arguments: list[str] = []
        self.runs: list[Run] = []

    def __getstate__(self) -> dict[str, Any]:
        return {key: vars(self)[key] for key in ("_launched", "_varied", "_numbered")}

    def _job(self, arguments: Sequence[str], number: int, settings: Settings) -> Job:
        typed = dict(argument.lstrip("+").partition("=")[::2] for argument in arguments)
        varied = [(key, typed[key]) for key in self._varied if key not in ("seed", "num_seeds")]
        if self._numbered:  # a tuner's values have too many digits for a name, and may repeat
            varied = [("trial", f"{number:03}")]
        return Job(job_name(varied), settings)

    def __call__(self, config: DictConfig) -> float:
        hydra = HydraConfig.get()
        arguments, tree = list(hydra.overrides.task), OmegaConf.to_container(config, resolve=True)
        assert isinstance(tree, dict)
        job = self._job(
            arguments, hydra.job.num, settings_of({str(k): v for k, v in tree.items()}, arguments)
        )
        with working_directory_importable(self._launched.working_directory):
            runs = runs_of([job], self._launched.root, EnvCatalogue(), alone=False)
        return self._launched.train(runs)

    def prepare(
        self, jobs: Sequence[Sequence[str]], first_number: int, trains_here: bool = False
    ) -> list[list[Run]]:
        """Check every job, and only then write anything. Returns each job's runs."""
        varied, checked = frozenset(self._varied), []
        for number, arguments in enumerate(jobs, first_number):
            tree = self._composer.job_tree([*self.hydra_arguments, *arguments], varied)
            checked.append(self._job(arguments, number, settings_of(tree, arguments)))
        runs = runs_of(checked, self._launched.root, self._envs, alone=False)
        if trains_here:
            check_devices(runs, self._envs)
        self._destination.accept(runs)
        if not self.runs:
            print(banner(runs, self._envs), flush=True)
        self.runs += runs
        remaining = iter(runs)
        return [[next(remaining) for _ in range(job.settings.num_seeds)] for job in checked]

    def train_together(self, jobs: Sequence[Sequence[str]], first_number: int) -> list[JobReturn]:
        by_job = self.prepare(jobs, first_number, trains_here=True)
        runs = [run for job_runs in by_job for run in job_runs if not run.is_finished]
        cores = usable_cores(by_job[0][0].settings.cores, self._fresh_process)
        train_runs(self._launched.root, runs, self._envs, cores)
        results = [JobReturn(overrides=arguments, status=JobStatus.COMPLETED) for arguments in jobs]
        for result, job_runs in zip(results, by_job, strict=True):
            try:
                result.return_value = score(job_runs)
            except JobFailedError as error:
                result.return_value, result.status = error, JobStatus.FAILED
        return results
