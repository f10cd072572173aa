"""Turn Ctrl-C, SIGTERM, a closed terminal and Slurm's pre-emption signal into a stop between updates."""

import contextlib
import ctypes
import math
import signal
import sys
import threading
import time
from collections.abc import Callable, Iterator
from multiprocessing.sharedctypes import RawValue
from typing import Any, Self

_NAMES = ("SIGINT", "SIGTERM", "SIGUSR2", "SIGHUP")
STOP_SIGNALS = [getattr(signal, name) for name in _NAMES if hasattr(signal, name)]


@contextlib.contextmanager
def stop_signals_held() -> Iterator[None]:
    """A child started in this block inherits the hold, so Ctrl-C cannot kill it while it imports."""
    with contextlib.ExitStack() as stack:
        if sys.platform == "win32":
            ctypes.windll.kernel32.SetConsoleCtrlHandler(None, True)
            stack.callback(ctypes.windll.kernel32.SetConsoleCtrlHandler, None, False)
        else:
            blocked = signal.pthread_sigmask(signal.SIG_BLOCK, STOP_SIGNALS)
            stack.callback(signal.pthread_sigmask, signal.SIG_SETMASK, blocked)
        yield


def leave_stopping_to_parent() -> None:
    """A terminal or scheduler signals the whole group, but the parent decides when a child stops.

    Signals that were ignored or held would stay so for the programs that an environment starts.
    """
    for number in STOP_SIGNALS:
        signal.signal(number, lambda *_: None)
    if sys.platform == "win32":
        signal.signal(signal.SIGINT, signal.SIG_IGN)  # see `_console_handler`; it is not passed on
        ctypes.windll.kernel32.SetConsoleCtrlHandler(None, False)
    else:
        signal.pthread_sigmask(signal.SIG_UNBLOCK, STOP_SIGNALS)


@contextlib.contextmanager
def _console_handler(is_handled: Callable[[int], bool]) -> Iterator[None]:
    """Take Windows' Ctrl-C ahead of Python, whose handlers make a wait on a pipe fail with EINTR."""
    with contextlib.ExitStack() as stack:
        if sys.platform == "win32":
            handler = ctypes.WINFUNCTYPE(ctypes.c_int, ctypes.c_uint)(
                lambda event: event == signal.CTRL_C_EVENT and is_handled(signal.SIGINT)
            )
            ctypes.windll.kernel32.SetConsoleCtrlHandler(handler, True)
            stack.callback(ctypes.windll.kernel32.SetConsoleCtrlHandler, handler, False)
        yield


class StopRequest:
    """Within the block, a signal only sets `flag`, which child processes can read too.

    On leaving, the signal goes on to its previous handler: Python's raises KeyboardInterrupt, and
    submitit's requeues the job. A second Ctrl-C does not wait.
    """

    def __init__(self) -> None:
        self.flag = RawValue(ctypes.c_bool, False)
        self._received: list[int] = []
        self._previous: dict[int, Any] = {}
        self._console = contextlib.ExitStack()

    def __enter__(self) -> Self:
        if threading.current_thread() is threading.main_thread():
            for number in STOP_SIGNALS:
                if signal.getsignal(number) not in (signal.SIG_IGN, None):
                    self._previous[number] = signal.signal(number, self._handle)
        if signal.SIGINT in self._previous:
            self._console.enter_context(_console_handler(self._note))
        return self

    def _note(self, number: int) -> bool:
        """False for a second Ctrl-C."""
        if number == signal.SIGINT and number in self._received:
            return False
        self._received.append(number)
        self.flag.value = True
        return True

    def _handle(self, number: int, _: Any) -> None:
        if not self._note(number):
            raise KeyboardInterrupt

    def __exit__(self, error_type: Any, *_: Any) -> None:
        self._console.close()
        for number, handler in self._previous.items():
            signal.signal(number, handler)
        if error_type is None:
            for number in dict.fromkeys(self._received):
                signal.raise_signal(number)


class Abandoned(BaseException):
    """Raised inside an environment that keeps a requested stop waiting."""


class Watchdog:
    """Abandons work in the main thread, once `stop.value` has been set for some time."""

    def __init__(self, stop: Any) -> None:
        self._patience, self._has_fired, self._was_abandoned = math.inf, False, False
        self._stop, self._closed = stop, threading.Event()
        self._thread = threading.Thread(target=self._watch, daemon=True)

    def start(self) -> None:
        if hasattr(signal, "SIGALRM") and threading.current_thread() is threading.main_thread():
            self._previous = signal.signal(signal.SIGALRM, self._interrupt)
            self._thread.start()

    def call[Result](self, work: Callable[[], Result], patience: float) -> Result:
        """`work` must be safe to throw away."""
        try:
            self._patience = patience
            result = work()
        finally:
            self._patience = math.inf
        if self._was_abandoned:  # a bare `except` swallowed it, and may have made up a result
            raise Abandoned
        return result

    def _watch(self) -> None:
        since = time.monotonic()
        while not self._closed.wait(0.25):
            if not self._stop.value:
                since = time.monotonic()
            elif time.monotonic() - since > self._patience:
                since, self._has_fired = time.monotonic(), True
                signal.pthread_kill(threading.main_thread().ident or 0, signal.SIGALRM)

    def _interrupt(self, number: int, frame: Any) -> None:
        if self._has_fired and self._patience < math.inf:
            self._was_abandoned = True
            raise Abandoned
        if not self._has_fired and callable(self._previous):  # the caller's own alarm
            self._previous(number, frame)

    def close(self) -> None:
        if self._thread.is_alive():
            self._closed.set()
            self._thread.join()
            signal.signal(signal.SIGALRM, self._previous or signal.SIG_DFL)
