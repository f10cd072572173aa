"""Spread pieces over the cores, and let a run that crashes fail alone."""

import contextlib
import dataclasses
import functools
import itertools
import sys
import time
from collections import defaultdict, deque
from collections.abc import Collection, Sequence
from multiprocessing.connection import wait
from pathlib import Path

from msgspec.structs import replace

from pgrun.caller import notices_to
from pgrun.envs.making import is_local
from pgrun.errors import UsageError
from pgrun.kernels.link import start_runtime
from pgrun.plugins.generators import repeatable_numerics
from pgrun.runner.plan import EnvCatalogue
from pgrun.runner.populations import Piece, plan_pieces
from pgrun.runner.progress import Display, resume_command
from pgrun.runner.worker import Compiling, Ended, Message, serve, train_piece
from pgrun.store.run import Run
from pgrun.system.processes import Child, Cores, imports_are_done
from pgrun.system.signals import StopRequest
from pgrun.text import say
from pgrun.training.loop import Progress

# After a stop, workers that have all been silent this long are killed.
_STUCK_SECONDS = 60


def train_runs(root: Path, runs: Sequence[Run], envs: EnvCatalogue, cores: Cores) -> None:
    """Train each run to its end, from its checkpoint if it has one."""
    while runs:
        with notices_to(functools.cache(lambda line: print(line, file=sys.stderr))):  # each once
            pieces = plan_pieces(runs, envs, cores.count)
        start_runtime()
        uses_torch = any(run.settings.uses_torch for run in runs)  # once, for all the workers
        with repeatable_numerics(uses_torch), StopRequest() as stop:
            imports_are_done()
            with Display(pieces) as display:
                scheduler = _Scheduler(pieces, cores, stop, display)
                scheduler.run()
            # No other process could make a notebook's own environment.
            can_resume = not is_local(runs[0].settings.env.id)
            if scheduler.fatal_error:
                advice = f" Once that is fixed, run: {resume_command(root)}" * can_resume
                raise UsageError(scheduler.fatal_error + advice)
            if not stop.flag.value:
                return
            say("Stopped and saved." + f" To continue: {resume_command(root)}" * can_resume)
        # The signal's own handler let the process live, as submitit's does for SIGTERM.
        runs = _still_to_train(runs)


def _still_to_train(runs: Sequence[Run]) -> list[Run]:
    return [run for run in runs if not run.is_finished and run.read_summary().status != "failed"]


class _Scheduler:
    def __init__(
        self, pieces: list[Piece], cores: Cores, stop: StopRequest, display: Display
    ) -> None:
        self._cores, self._stop, self._display = cores, stop.flag, display
        self._waiting = deque(pieces)
        self.fatal_error: str | None = None

    def run(self) -> None:
        runs = [run for piece in self._waiting for run in piece.runs]
        if len(runs) > 1 and runs[0].settings.cores != 1:
            self._run_in_children()
        while self._waiting and not self._stop.value:
            piece = self._waiting.popleft()
            receive = functools.partial(self._receive, piece)
            receive(train_piece(piece, self._cores, self._stop, receive))

    def _launcher(self, piece: Piece) -> Cores:
        return self._cores.for_training(piece.device, piece.runs[0].settings.uses_torch)

    def _next_piece(self, busy: Collection[Piece]) -> Piece | None:
        """The first that can start in a child now. A GPU takes one at a time."""
        if self._stop.value or len(busy) >= self._cores.count:
            return None
        taken = {piece.device for piece in busy} - {"cpu"}
        for index, piece in enumerate(self._waiting):
            if piece.device not in taken and self._launcher(piece).start_method:
                del self._waiting[index]
                return piece
        return None

    def _run_in_children(self) -> None:
        idle: dict[str, list[Child]] = defaultdict(list)  # by device
        busy: dict[Child, Piece] = {}
        heard = time.monotonic()
        try:
            while time.monotonic() - heard < _STUCK_SECONDS:
                while piece := self._next_piece(busy.values()):
                    share = max(self._cores.count // (len(busy) + len(self._waiting) + 1), 1)
                    spare = idle[piece.device]
                    child = (
                        spare.pop() if spare else Child(self._launcher(piece), serve, self._stop)
                    )
                    busy[child] = piece
                    child.pipe.send((piece, dataclasses.replace(self._cores, count=share)))
                if not busy:
                    break
                # With a timeout, since a dead child's own children can keep its pipe open.
                ready = wait([child.pipe for child in busy], timeout=1)
                heard = heard if self._stop.value and not ready else time.monotonic()
                for child in [c for c in busy if c.pipe in ready or not c.process.is_alive()]:
                    message = self._read(child)
                    self._receive(busy[child], message)
                    if isinstance(message, Ended):
                        # State may also live in a module, where the next run must not find it.
                        if (piece := busy.pop(child)).is_stateless and child.process.is_alive():
                            idle[piece.device].append(child)
                        else:
                            child.dismiss()
        finally:
            for child in busy:
                child.kill()
            for child in itertools.chain(*idle.values()):
                child.dismiss()

    @staticmethod
    def _read(child: Child) -> Message:
        with contextlib.suppress(EOFError):
            return child.receive()
        child.process.join(1)
        child.kill()
        return Ended(f"Its process died with exit code {child.process.exitcode}.")

    def _receive(self, piece: Piece, message: Message) -> None:
        if isinstance(message, Progress):
            self._display.update(piece, message)
        elif isinstance(message, str):
            self._display.say_once(message)
        elif isinstance(message, Compiling):
            self._display.note_compiling()
        elif message.error and message.stops_everything:
            self.fatal_error = self.fatal_error or message.error
            self._stop.value = True
        elif message.error:
            self._assign_blame(piece, message.error)
            if message.trace:
                self._display.say_once(message.trace.rstrip(), key=message.error)

    def _assign_blame(self, piece: Piece, error: str) -> None:
        suspects = [run for run in piece.runs if not run.is_finished]
        if len(piece.runs) > 1:
            # Halving finds the run at fault, and the rest go on from their checkpoints.
            self._waiting.extendleft(dataclasses.replace(piece, runs=suspects).halves())
        elif not (run := piece.runs[0]).is_finished:
            run.write_summary(replace(run.read_summary(), status="failed", error=error))
            self._display.give_up(run)
