"""Turn Ctrl-C, SIGTERM, a closed terminal and Slurm's pre-emption signal into a stop between updates."""

import ctypes
import signal
import threading
from multiprocessing.sharedctypes import RawValue
from typing import Any, Self

_NAMES = ("SIGINT", "SIGTERM", "SIGUSR2", "SIGHUP")
STOP_SIGNALS = [getattr(signal, name) for name in _NAMES if hasattr(signal, name)]


class StopRequest:
    """Within the block, a signal only sets `flag`, which child processes can read too.

    On leaving, the signal goes on to its previous handler: Python's raises KeyboardInterrupt, and
    submitit's requeues the job. A second Ctrl-C does not wait.
    """

    def __init__(self) -> None:
        self.flag = RawValue(ctypes.c_bool, False)
        self._received: list[int] = []
        self._previous: dict[int, Any] = {}

    def __enter__(self) -> Self:
        if threading.current_thread() is threading.main_thread():
            for number in STOP_SIGNALS:
                if signal.getsignal(number) not in (signal.SIG_IGN, None):
                    self._previous[number] = signal.signal(number, self._note)
        return self

    def _note(self, number: int, _: Any) -> None:
        if number == signal.SIGINT and number in self._received:
            raise KeyboardInterrupt
        self._received.append(number)
        self.flag.value = True

    def __exit__(self, error_type: Any, *_: Any) -> None:
        for number, handler in self._previous.items():
            signal.signal(number, handler)
        if error_type is None:
            for number in dict.fromkeys(self._received):
                signal.raise_signal(number)
