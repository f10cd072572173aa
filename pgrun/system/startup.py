"""Settings for a process that is pgrun's own. `pgrun.train` leaves its caller's process alone."""

import gc
import io
import os
import sys

_held_thresholds: list[tuple[int, int, int]] = []


def prepare_process() -> None:
    for variable in ("OMP_NUM_THREADS", "OPENBLAS_NUM_THREADS"):
        os.environ.setdefault(variable, "1")
    # Windows gives redirected output a code page, which lacks most letters that a path may hold.
    for stream in (sys.stdout, sys.stderr):
        if sys.platform == "win32" and isinstance(stream, io.TextIOWrapper):
            stream.reconfigure(encoding="utf-8", errors=stream.errors)
    # Once glibc has freed a block this large, it keeps smaller ones instead of returning them to
    # the system, which would hand each update fresh pages to fault in.
    bytes(30 << 20)
    # Imports create half a million objects that all live on. Looking through them is time lost.
    _held_thresholds.append(gc.get_threshold())
    gc.set_threshold(1_000_000)


def imports_are_done() -> None:
    """Collect garbage as usual from here on, but only among new objects."""
    if _held_thresholds:
        gc.freeze()
        gc.set_threshold(*_held_thresholds.pop())
