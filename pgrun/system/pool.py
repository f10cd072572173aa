"""Share tasks among child processes, so that one that crashes takes no other with it."""

import contextlib
import ctypes
import dataclasses
import functools
import itertools
import sys
import time
from collections import defaultdict, deque
from collections.abc import Callable, Collection, Iterable
from multiprocessing.connection import Connection, wait
from typing import Any, NamedTuple, Protocol

from pgrun.messages import announce
from pgrun.plugins.generators import users_variables_preserved
from pgrun.system.processes import Child, Cores

# After a stop, children that have all been silent this long are killed.
_STUCK_SECONDS = 60


class Task(Protocol):
    @property
    def device(self) -> str: ...

    @property
    def uses_torch(self) -> bool: ...

    @property
    def is_stateless(self) -> bool:
        """If not, state may stay behind in a module, where the next task must not find it."""


class Done(NamedTuple):
    """A task's last message."""

    failure: Any = None  # what the work returned
    crash: str | None = None


Send = Callable[[Any], None]


class Pool[OwnTask: Task]:
    """`work(task, cores, send)` runs in a child, or here if none can start.

    `receive(task, message)` runs here, with all that it sends and then with its `Done`. It may add
    to `waiting`. No task starts once `stop.value` is set.
    """

    def __init__(
        self,
        work: Callable[[OwnTask, Cores, Send], Any],
        receive: Callable[[OwnTask, Any], None],
        tasks: Iterable[OwnTask],
        cores: Cores,
        stop: Any = None,
    ) -> None:
        self._work, self._receive, self._cores = work, receive, cores
        self._stop = ctypes.c_bool() if stop is None else stop
        self.waiting = deque(tasks)

    def run(self, in_children: bool) -> None:
        if in_children:
            self._run_in_children()
        if len(self.waiting) > 1 and not all(task.is_stateless for task in self.waiting):
            announce(
                "These runs share one process. After each, pgrun resets the variables of your modules "
                "and classes, but not what other objects or libraries hold."
            )
        while self.waiting and not self._stop.value:
            receive = functools.partial(self._receive, task := self.waiting.popleft())
            with contextlib.ExitStack() as stack:
                if self.waiting and not task.is_stateless:
                    stack.enter_context(users_variables_preserved())
                failure = self._work(task, self._cores, receive)
            receive(Done(failure))

    def _starter(self, task: OwnTask) -> Cores:
        return self._cores.for_training(task.device, task.uses_torch)

    def _next_task(self, busy: Collection[OwnTask]) -> OwnTask | None:
        """The first that can start in a child now. A GPU takes one at a time."""
        if self._stop.value or len(busy) >= self._cores.count:
            return None
        taken = {task.device for task in busy} - {"cpu"}
        for index, task in enumerate(self.waiting):
            if task.device not in taken and self._starter(task).start_method:
                del self.waiting[index]
                return task
        return None

    def _run_in_children(self) -> None:
        idle: dict[str, list[Child]] = defaultdict(list)  # by device
        busy: dict[Child, OwnTask] = {}
        heard = time.monotonic()
        try:
            while time.monotonic() - heard < _STUCK_SECONDS:
                while task := self._next_task(busy.values()):
                    share = max(self._cores.count // (len(busy) + len(self.waiting) + 1), 1)
                    spare = idle[task.device]
                    child = spare.pop() if spare else Child(self._starter(task), _serve, self._work)
                    busy[child] = task
                    child.pipe.send((task, dataclasses.replace(self._cores, count=share)))
                if not busy:
                    break
                # With a timeout, since a dead child's own children can keep its pipe open.
                ready = wait([child.pipe for child in busy], timeout=1)
                heard = heard if self._stop.value and not ready else time.monotonic()
                for child in [c for c in busy if c.pipe in ready or not c.process.is_alive()]:
                    self._receive(busy[child], message := _read(child))
                    if isinstance(message, Done):
                        # A failure may have left its GPU unusable to that process.
                        if (task := busy.pop(child)).is_stateless and not any(message):
                            idle[task.device].append(child)
                        else:
                            child.dismiss()
        finally:
            for child in busy:
                child.kill()
            for child in itertools.chain(*idle.values()):
                child.dismiss()


def _read(child: Child) -> Any:
    with contextlib.suppress(EOFError):
        return child.receive()
    child.process.join(1)
    child.kill()
    return Done(crash=f"Its process died with exit code {child.process.exitcode}.")


def _serve(pipe: Connection, work: Callable[[Any, Cores, Send], Any]) -> None:
    for task, cores in iter(pipe.recv, None):
        done = Done(work(task, cores, pipe.send))
        with contextlib.suppress(OSError):
            sys.stdout.flush()  # what the user's code has printed
        pipe.send(done)
