"""The sweeper and launcher that let pgrun train a whole sweep as one computation.

Hydra's own pair compose every job twice and run the jobs one by one. These hand whole batches to the
task function, a `pgrun.cli.task.SweepTask`.
"""

from collections.abc import Sequence
from typing import Any

from hydra.core.override_parser.overrides_parser import OverridesParser
from hydra.core.utils import JobReturn
from hydra.plugins.launcher import Launcher

from pgrun.config.hydra_internals import basic_sweeper
from pgrun.errors import UsageError


class PopulationSweeper(basic_sweeper.BasicSweeper):
    """Hydra's grid, checked in full before any job starts, and not stopped by a job that fails."""

    def setup(self, *, hydra_context: Any, task_function: Any, config: Any) -> None:
        super().setup(hydra_context=hydra_context, task_function=task_function, config=config)
        self._task = task_function

    def sweep(self, arguments: list[str]) -> Sequence[JobReturn]:
        assert self.hydra_context and self.launcher
        parser = OverridesParser.create(config_loader=self.hydra_context.config_loader)
        in_config = [f"{key}={value}" for key, value in self.params.items()]
        (jobs,) = self.split_arguments(parser.parse_overrides(in_config + arguments), None)
        size = len(jobs) if self.max_batch_size in (None, -1) else self.max_batch_size
        if not isinstance(size, int) or size < 1:
            raise UsageError(
                "hydra.sweeper.max_batch_size must be a whole number, 1 or more, or null."
            )
        self._task.prepare(jobs, 0, trains_here=isinstance(self.launcher, PopulationLauncher))
        results: list[JobReturn] = []
        for first in range(0, len(jobs), size):
            results += self.launcher.launch(jobs[first : first + size], initial_job_idx=first)
        return results


class PopulationLauncher(Launcher):
    def __init__(self) -> None:
        self._task: Any = None

    def setup(self, *, hydra_context: Any, task_function: Any, config: Any) -> None:
        self._task = task_function

    def launch(
        self, job_overrides: Sequence[Sequence[str]], initial_job_idx: int
    ) -> Sequence[JobReturn]:
        return self._task.train_together(job_overrides, initial_job_idx)
