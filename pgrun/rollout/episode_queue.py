"""Hand out one run's episodes to the processes that play them. Who plays one makes no difference to it."""

import contextlib
import ctypes
import sys
from collections.abc import Callable
from typing import Any

from pgrun.rollout.base import Request


class QueueCounts(ctypes.Structure):
    """Of one run's batch. Episodes count from 0."""

    _fields_ = tuple(
        (name, ctypes.c_int64) for name in ("started", "steps_finished", "after_finished", "needed")
    )

    def restart(self) -> None:
        self.started = self.steps_finished = self.after_finished = 0
        self.needed = sys.maxsize  # no later episode can be part of the batch


class EpisodeQueue:
    """`width(index)` is how many to hand out at once. `shared` is a multiprocessing Value of QueueCounts."""

    def __init__(
        self,
        request: Request,
        run: int,
        width: Callable[[int], int] = lambda _: 1,
        shared: Any = None,
    ) -> None:
        self._size, self._by_steps, self._width = int(request.sizes[run]), request.by_steps, width
        self._progress = shared.get_obj() if shared else QueueCounts(needed=sys.maxsize)
        self._lock = shared.get_lock() if shared else contextlib.nullcontext()
        self._latest = range(0)
        # Only then can another process finish the batch while this one is in an episode.
        self.is_overtaken = self._is_overtaken if shared and request.by_steps else None

    def take(self, finished_steps: int) -> range:
        """The next episodes, given the steps in the latest. Empty once there are enough."""
        with self._lock:
            progress = self._progress
            progress.steps_finished += finished_steps
            progress.after_finished = max(progress.after_finished, self._latest.stop)
            if (progress.steps_finished if self._by_steps else progress.started) >= self._size:
                progress.needed = min(progress.needed, progress.after_finished)
                return range(0)
            first = progress.started
            progress.started = min(first + self._width(first), self._size)
            self._latest = range(first, progress.started)
            return self._latest

    def _is_overtaken(self) -> bool:
        """Whether earlier episodes already have enough steps, so that the latest may be cut short."""
        return self._latest.start >= self._progress.needed
