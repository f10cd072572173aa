"""Execute: train runs that have been laid out. Every command and launcher comes through here."""

import dataclasses
import functools
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from msgspec.structs import replace

from pgrun.envs.catalogue import EnvCatalogue
from pgrun.envs.making import is_local
from pgrun.kernels.link import start_runtime
from pgrun.plugins.generators import repeatable_numerics
from pgrun.runner.populations import Population, populations_of
from pgrun.runner.progress import Display, resume_command
from pgrun.runner.worker import Compiling, Failure, train_population
from pgrun.store.files import StorageError
from pgrun.store.run import Run
from pgrun.system.pool import Done, Pool
from pgrun.system.processes import Cores, imports_are_done, usable_cores, with_variables
from pgrun.system.signals import StopRequest
from pgrun.text import grouped, say
from pgrun.training.loop import Progress


def execute(root: Path, runs: Sequence[Run], envs: EnvCatalogue, cores: int | None = None) -> None:
    """Train each run to its end, from its checkpoint if it has one. A run that fails, fails alone."""
    unfinished = [run for run in runs if not run.is_finished]
    # No other process could make a notebook's own environment.
    again = (
        None if any(is_local(run.settings.env.id) for run in runs) else resume_command(root, runs)
    )
    # Variables belong to the whole process, so runs that differ in them take turns.
    for turn in grouped(unfinished, lambda run: (*run.variables.items(), run.settings.cores)):
        with with_variables(turn[0].variables):
            while turn:
                turn = _train(turn, envs, usable_cores(turn[0].settings.cores or cores), again)


def _train(runs: Sequence[Run], envs: EnvCatalogue, cores: Cores, again: str | None) -> list[Run]:
    """Returns those that are left, if a signal stopped them but let the process live."""
    populations = populations_of(runs, envs, cores.count)
    start_runtime()
    uses_torch = any(run.settings.uses_torch for run in runs)  # once, for all the workers
    with repeatable_numerics(uses_torch), StopRequest() as stop:
        imports_are_done()
        with Display(populations) as display:
            supervisor = _Supervisor(populations, cores, stop.flag, display)
            supervisor.pool.run(in_children=len(runs) > 1 and runs[0].settings.cores != 1)
        if error := supervisor.fatal_error:
            raise StorageError(f"{error} Once that is fixed, run: {again}" if again else error)
        if not stop.flag.value:
            return []
        say(f"Stopped and saved. To continue: {again}" if again else "Stopped and saved.")
    # submitit's handler does so for SIGTERM.
    return [run for run in runs if not run.is_finished and run.read_summary().status != "failed"]


class _Supervisor:
    """Acts on what the populations report."""

    def __init__(
        self, populations: list[Population], cores: Cores, stop: Any, display: Display
    ) -> None:
        work = functools.partial(train_population, stop)
        self.pool = Pool(work, self._receive, populations, cores, stop)
        self._stop, self._display = stop, display
        self.fatal_error: str | None = None

    def _receive(self, population: Population, message: Progress | Compiling | Done | str) -> None:
        if isinstance(message, Progress):
            self._display.update(population, message)
        elif isinstance(message, str):
            self._display.say_once(message)
        elif isinstance(message, Compiling):
            self._display.note_compiling()
        elif failure := Failure(message.crash) if message.crash else message.result:
            self._assign_blame(population, failure)

    def _assign_blame(self, population: Population, failure: Failure) -> None:
        suspects = [run for run in population.runs if not run.is_finished]
        if failure.stops_everything:
            self.fatal_error = self.fatal_error or failure.error
            self._stop.value = True
        elif len(population.runs) > 1:
            # Halving finds the run at fault, and the rest go on from their checkpoints.
            halves = filter(None, (suspects[: len(suspects) // 2], suspects[len(suspects) // 2 :]))
            self.pool.waiting.extendleft(
                dataclasses.replace(population, runs=half) for half in halves
            )
        elif suspects:
            (run,) = suspects
            run.write_summary(replace(run.read_summary(), status="failed", error=failure.error))
            self._display.give_up(run)
        if failure.trace:
            self._display.say_once(failure.trace.rstrip(), key=failure.error)
