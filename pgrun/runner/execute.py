"""Execute: train runs that have been laid out. Every command and launcher comes through here."""

import contextlib
import dataclasses
import functools
import multiprocessing
import sys
import traceback
from collections.abc import Sequence
from pathlib import Path
from typing import Any, NamedTuple

from msgspec.structs import replace
from numba.core.errors import NumbaError

from pgrun.envs.catalogue import EnvCatalogue
from pgrun.envs.making import is_local
from pgrun.kernels.link import on_first_compile, start_runtime
from pgrun.messages import UsageError, called
from pgrun.plugins.generators import repeatable_numerics
from pgrun.runner.populations import Population, populations_of
from pgrun.runner.progress import Display, resume_command
from pgrun.store.files import StorageError
from pgrun.store.run import Run
from pgrun.system.pool import Done, Pool, Send
from pgrun.system.processes import Cores, imports_are_done, usable_cores, with_variables
from pgrun.system.signals import StopRequest
from pgrun.text import grouped, say
from pgrun.training.head_start import head_start
from pgrun.training.learner import Learner
from pgrun.training.loop import Loop, Progress


class Compiling:
    pass


class Failure(NamedTuple):
    error: str
    trace: str | None = None
    stops_everything: bool = False  # no run is at fault, and none could go on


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
        elif failure := Failure(message.crash) if message.crash else message.failure:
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


def train_population(stop: Any, population: Population, cores: Cores, send: Send) -> Failure | None:
    """It sends its `Progress`, its notices, and word that it is `Compiling`."""
    runs, uses_torch = population.runs, population.uses_torch
    try:
        with (
            repeatable_numerics(
                uses_torch, differentiates_twice=runs[0].settings.update == "natural"
            ),
            called(take_notice=functools.cache(send)),  # each once
            head_start(runs[0].settings, Cores() if uses_torch else cores) as start_compiling,
            on_first_compile(lambda: send(Compiling())),
            on_first_compile(start_compiling),
        ):
            learner = Learner([run.settings for run in runs], population.device, cores)
            with contextlib.closing(learner):
                Loop(runs, learner, stop, send).train()
    except UsageError as error:
        return Failure(str(error), stops_everything=isinstance(error, StorageError))
    except SystemExit as error:
        return Failure(f"Your code called sys.exit({error.code!r}).", traceback.format_exc())
    except Exception as error:
        headline = f"{type(error).__name__}: {error}".partition("\n")[0]
        if uses_torch and isinstance(error, sys.modules["torch"].AcceleratorError):
            # That leaves the GPU unusable to this process. Only a child can be replaced.
            is_caller = not multiprocessing.parent_process()
            return Failure(f"The GPU failed: {headline}.", stops_everything=is_caller)
        hints = [note for note in getattr(error, "__notes__", ()) if "\n" not in note]
        if isinstance(error, NumbaError):
            hints.append(
                "Numba cannot compile the dynamics. Run them as Python with env.compiled=false."
            )
        return Failure(". ".join([headline, *hints]), traceback.format_exc())
    return None
