"""pgrun's own launcher. A tuner hands it a batch of trials, and it passes them on whole."""

from collections.abc import Sequence
from typing import Any

from hydra.core.utils import JobReturn
from hydra.plugins.launcher import Launcher


class PopulationLauncher(Launcher):
    def __init__(self) -> None:
        self._train_batch: Any = None

    def setup(self, *, hydra_context: Any, task_function: Any, config: Any) -> None:
        self._train_batch = task_function

    def launch(
        self, job_overrides: Sequence[Sequence[str]], initial_job_idx: int
    ) -> Sequence[JobReturn]:
        return self._train_batch(job_overrides, initial_job_idx)
