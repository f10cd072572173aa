"""Train one population, in whichever process this is."""

import contextlib
import functools
import sys
import traceback
from collections.abc import Callable, Iterator
from multiprocessing.connection import Connection
from typing import Any, NamedTuple

import numpy as np
from numba.core.errors import NumbaError

from pgrun.caller import called
from pgrun.errors import UsageError
from pgrun.kernels.each import Layout
from pgrun.kernels.link import on_first_compile
from pgrun.kernels.threads import Threads
from pgrun.plugins.generators import repeatable_numerics
from pgrun.policy.mlp import CompiledMlp
from pgrun.policy.network import Architecture
from pgrun.runner.populations import Population
from pgrun.store.files import StorageError
from pgrun.system.pool import Send
from pgrun.system.processes import Child, Cores
from pgrun.training.learner import Learner
from pgrun.training.loop import Loop
from pgrun.updates.optimisers import Optimiser, norms


class Compiling:
    pass


class Failure(NamedTuple):
    error: str
    trace: str | None = None
    stops_everything: bool = False  # no run is at fault, and none could go on


def train_population(stop: Any, population: Population, cores: Cores, send: Send) -> Failure | None:
    """It sends its `Progress`, its notices, and word that it is `Compiling`."""
    runs, uses_torch = population.runs, population.uses_torch
    try:
        with (
            repeatable_numerics(uses_torch),
            called(take_notice=functools.cache(send)),  # each once
            _head_start(Cores() if uses_torch else cores) as start_compiling,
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
            # That leaves the GPU unusable to this process.
            return Failure(f"The GPU failed: {headline}.", stops_everything=True)
        hints = [note for note in getattr(error, "__notes__", ()) if "\n" not in note]
        if isinstance(error, NumbaError):
            hints.append(
                "Numba cannot compile the dynamics. Run them as Python with env.compiled=false."
            )
        return Failure(". ".join([headline, *hints]), traceback.format_exc())
    return None


@contextlib.contextmanager
def _head_start(cores: Cores) -> Iterator[Callable[[], None]]:
    """Yields a function that has a spare core compile the kernels that learn, on a first run.

    The two meet only in the cache on disk. If the other is late or fails, this one compiles them.
    """
    with contextlib.ExitStack() as stack:

        def start() -> None:
            if cores.count > 1 and cores.start_method:
                stack.callback(Child(cores, _learn_from_nothing).kill)

        yield start


def _learn_from_nothing(_: Connection) -> None:
    """One step on the smallest network. A kernel's code is the same for any size."""
    network = CompiledMlp(Architecture([1, 1], "relu"), np.zeros((1, 2)), 0, Threads())
    layout, zeros = Layout.of_steps(1), np.zeros((1, 1), np.float32)
    gradient = network.vjp(zeros, layout, zeros)
    norms(gradient, layout)
    Optimiser("adam", network).ascend(gradient, layout, np.zeros(1))
    network.forward(zeros, layout)
