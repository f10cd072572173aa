"""This process's start-up, and children that talk over a pipe and never outlive it."""

import contextlib
import dataclasses
import gc
import io
import multiprocessing
import os
import sys
import threading
import traceback
from collections.abc import Callable, Iterator, Mapping
from multiprocessing import resource_tracker
from multiprocessing.connection import Connection
from typing import Any

from pgrun.messages import UsageError, called, caller
from pgrun.system.signals import leave_stopping_to_parent, stop_signals_held


@dataclasses.dataclass(frozen=True)
class Cores:
    """How many cores a job may use, and how it may start processes (None: it may not)."""

    count: int = 1
    start_method: str | None = None
    may_spawn: bool = False

    def for_training(self, device: str, uses_torch: bool) -> "Cores":
        """A forked child cannot use a GPU, nor autograd if its parent has used that with a GPU in sight."""
        torch = sys.modules.get("torch")
        if device != "cpu" or (uses_torch and torch and torch.cuda.is_available()):
            return dataclasses.replace(self, start_method="spawn" if self.may_spawn else None)
        return self

    @property
    def context(self) -> Any:
        return multiprocessing.get_context(self.start_method)


class Child:
    """Runs `serve(pipe, *arguments)` in a new process."""

    def __init__(self, cores: Cores, serve: Callable[..., None], *arguments: Any) -> None:
        self.pipe, theirs = cores.context.Pipe()
        arguments = (caller.get().is_command, serve, theirs, *arguments)
        self.process = cores.context.Process(target=_main, args=arguments)
        if cores.start_method == "spawn" and sys.platform != "win32":
            resource_tracker.ensure_running()  # left to `start`, that would end the hold early
        with stop_signals_held():
            self.process.start()
        theirs.close()

    def receive(self) -> Any:
        """Wait for its next message. Raises EOFError if it has died."""
        with contextlib.suppress(ConnectionError):  # which on Windows even `poll` raises
            # A dead child's own children can keep its pipe open, so waiting for its end is not enough.
            while not self.pipe.poll(0.2) and self.process.is_alive():
                pass
            if self.pipe.poll():
                return self.pipe.recv()
        raise EOFError

    def dismiss(self) -> None:
        """Ask an idle child to leave, and kill one that does not."""
        with contextlib.suppress(OSError):
            self.pipe.send(None)
        self.process.join(2)
        self.kill()

    def kill(self) -> None:
        self.process.kill()
        self.process.join()
        self.pipe.close()


def _main(is_command: bool, serve: Callable[..., None], pipe: Connection, *arguments: Any) -> None:
    leave_stopping_to_parent()
    threading.Thread(target=_follow_parent, daemon=True).start()
    with contextlib.suppress(EOFError, ConnectionError), called(is_command=is_command):
        serve(pipe, *arguments)


def portable(error: BaseException) -> BaseException:
    """In a form that a child can send: not every exception survives pickling, and no traceback does."""
    if isinstance(error, UsageError) or not multiprocessing.parent_process():
        return error
    plain = RuntimeError(f"{type(error).__name__}: {error}")
    plain.add_note(f"Raised in a worker process:\n{traceback.format_exc()}")
    return plain


def _follow_parent() -> None:
    parent = multiprocessing.parent_process()
    assert parent
    parent.join()
    os._exit(1)


def usable_cores(wanted: int | None = None) -> Cores:
    """Forking is instant and keeps a notebook's own environments, but is safe only on Linux.

    Spawning is only for the command, since it would run a Python caller's script again.
    """
    may_spawn = caller.get().is_command
    if sys.platform == "linux":
        method = None if multiprocessing.current_process().daemon else "fork"
        return Cores(wanted or len(os.sched_getaffinity(0)), method, may_spawn)
    return Cores(wanted or os.cpu_count() or 1, "spawn" if may_spawn else None, may_spawn)


@contextlib.contextmanager
def with_variables(variables: Mapping[str, str]) -> Iterator[None]:
    before = {name: os.environ[name] for name in variables if name in os.environ}
    os.environ.update(variables)
    try:
        yield
    finally:
        for name in variables:
            os.environ.pop(name, None)
        os.environ.update(before)


_held_thresholds: list[tuple[int, int, int]] = []


def prepare_process() -> None:
    """For the command alone. `pgrun.train` leaves its caller's process as it is."""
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
