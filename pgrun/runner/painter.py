"""A lone run's figure. Matplotlib takes as long to load as pgrun does, so a spare core does both at once."""

import contextlib
import sys
from collections.abc import Callable, Iterator
from multiprocessing.connection import Connection
from typing import TYPE_CHECKING

from pgrun.system.processes import Child, usable_cores

if TYPE_CHECKING:
    from pgrun.store.run import Run

Painter = Callable[["Run"], bytes | None]


def paint_here(run: "Run") -> bytes | None:
    from pgrun.reports.figures import run_picture  # which needs Matplotlib

    return run_picture(run)


@contextlib.contextmanager
def painter(is_likely_needed: bool) -> Iterator[Painter]:
    cores = usable_cores()
    has_spare_core = cores.count > 1 and cores.start_method == "fork"
    if not (is_likely_needed and has_spare_core) or "matplotlib.figure" in sys.modules:
        yield paint_here
        return

    def paint(run: "Run") -> bytes | None:
        with contextlib.suppress(EOFError, ConnectionError):
            child.pipe.send(run)
            return child.receive()
        return paint_here(run)  # to meet the same error here

    child = Child(cores, _paint_when_asked)
    try:
        yield paint
    finally:
        child.kill()


def _paint_when_asked(pipe: Connection) -> None:
    with contextlib.suppress(Exception):
        from pgrun.reports.figures import load_fonts

        load_fonts()
        pipe.send(paint_here(pipe.recv()))
