"""Jobs that another of Hydra's launchers runs, wherever it puts them, and what they return."""

import contextlib
import dataclasses
import itertools
import os
import statistics
import sys
import traceback
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from typing import Any

from hydra.core.plugins import Plugins
from hydra.errors import HydraException
from hydra.types import RunMode
from omegaconf import DictConfig

from pgrun.config.compose import Composer, own_hydra_state
from pgrun.config.hydra_internals import value_or_error
from pgrun.errors import UsageError
from pgrun.plugins.imports import working_directory_importable
from pgrun.runner.execute import train_runs
from pgrun.runner.launchers import cores_per_job, plugin_name, prepare_launch
from pgrun.runner.plan import EnvCatalogue
from pgrun.store.directory import JOB_LOCK, holding
from pgrun.store.run import Run, read_run, run_paths, setting_folder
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
    except Exception as error:
        if type(error) is ConnectionError:  # Ray's word for a cluster that it cannot find
            raise UsageError(f"The launcher could not connect. {error}") from None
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
        folder = first.path if first.path == self.root else setting_folder(first.path)
        with holding(folder, JOB_LOCK.format(first.settings.seed)):
            for run in runs:
                # Some resolvers, such as ${hydra:job.id}, give their true value only here.
                if not run.has_checkpoint:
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


def resume_with_launcher(root: Path, runs: Sequence[Run], arguments: Sequence[str]) -> None:
    """One job for the seeds of each setting."""
    jobs = [
        list(group) for _, group in itertools.groupby(runs, lambda run: setting_folder(run.path))
    ]
    with own_hydra_state():
        composer = Composer()
        config = composer.compose(arguments, RunMode.MULTIRUN)
        for key in composer.hydra_settings:
            if key.startswith(("run.", "sweep.", "sweeper")):
                raise UsageError(f"hydra.{key} has no effect on resume. Remove it.")
        if plugin_name(config.hydra.launcher) == "PopulationLauncher":
            raise UsageError(
                "hydra.* settings on resume need another launcher, as in hydra/launcher=submitit_slurm."
            )
        task = ResumeTask(LaunchedJobs(root, cores_per_job(config.hydra.launcher)), jobs)
        context = prepare_launch(composer, config, arguments, root)
        launcher = Plugins.instance().instantiate_launcher(context, task, config)
        with surviving_failures(root) as note_failures:
            note_failures(launcher.launch([[f"+resumed_job={job}"] for job in range(len(jobs))], 0))
