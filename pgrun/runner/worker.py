"""Train one piece, in whichever process this is."""

import contextlib
import dataclasses
import sys
import traceback
from collections.abc import Callable, Iterator
from multiprocessing.connection import Connection
from typing import Any

import numpy as np
from numba.core.errors import NumbaError

from pgrun.caller import notices_to
from pgrun.errors import UsageError
from pgrun.kernels.each import Layout
from pgrun.kernels.link import on_first_compile
from pgrun.kernels.threads import Threads
from pgrun.plugins.generators import repeatable_numerics
from pgrun.policy.mlp import CompiledMlp
from pgrun.policy.network import Architecture
from pgrun.runner.populations import Piece
from pgrun.store.files import StorageError
from pgrun.system.processes import Child, Cores
from pgrun.training.loop import Loop, Progress
from pgrun.training.population import Population
from pgrun.updates.optimisers import Optimiser, norms


class Compiling:
    pass


@dataclasses.dataclass(frozen=True)
class Ended:
    error: str | None = None
    trace: str | None = None
    stops_everything: bool = False  # no run is at fault, and none could go on


Message = Progress | Compiling | Ended | str  # which is a notice


def train_piece(piece: Piece, cores: Cores, stop: Any, send: Callable[[Message], None]) -> Ended:
    uses_torch = piece.device != "cpu" or piece.runs[0].settings.uses_torch
    try:
        with (
            repeatable_numerics(uses_torch),
            notices_to(send),
            head_start(Cores() if uses_torch else cores) as start_compiling,
            on_first_compile(lambda: send(Compiling())),
            on_first_compile(start_compiling),
        ):
            population = Population([run.settings for run in piece.runs], piece.device, cores)
            with contextlib.closing(population):
                Loop(piece.runs, population, stop, send).train()
    except UsageError as error:
        return Ended(str(error), stops_everything=isinstance(error, StorageError))
    except SystemExit as error:
        return Ended(f"Your code called sys.exit({error.code!r}).", traceback.format_exc())
    except Exception as error:
        headline = f"{type(error).__name__}: {error}".partition("\n")[0]
        if uses_torch and isinstance(error, sys.modules["torch"].AcceleratorError):
            # That leaves the GPU unusable to this process.
            return Ended(f"The GPU failed: {headline}.", stops_everything=True)
        hints = [note for note in getattr(error, "__notes__", ()) if "\n" not in note]
        if isinstance(error, NumbaError):
            hints.append(
                "Numba cannot compile the dynamics. Run them as Python with env.compiled=false."
            )
        return Ended(". ".join([headline, *hints]), traceback.format_exc())
    return Ended()


def serve(pipe: Connection, stop: Any) -> None:
    for piece, cores in iter(pipe.recv, None):
        pipe.send(train_piece(piece, cores, stop, pipe.send))


@contextlib.contextmanager
def head_start(cores: Cores) -> Iterator[Callable[[], None]]:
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
