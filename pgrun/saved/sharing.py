"""Share a sweep's evaluations among the cores.

Only the policies play in other processes. A rule is the user's own function, which may keep state.
"""

import contextlib
import dataclasses
import itertools
import sys
from collections.abc import Generator, Sequence
from multiprocessing.connection import Connection

from pgrun.kernels.link import start_runtime
from pgrun.saved.episodes import Outcomes
from pgrun.saved.evaluation import Evaluator
from pgrun.store.run import Run
from pgrun.system.processes import Child, Cores, usable_cores

Played = tuple[Run, Outcomes | None]


def cores_for(runs: Sequence[Run], fresh_process: bool) -> Cores:
    """No more than the runs allow. One with cores=1 may have a simulator that opens only once."""
    cores = usable_cores(None, fresh_process)
    limits = [run.settings.cores for run in runs if run.settings.cores]
    return dataclasses.replace(cores, count=min([cores.count, *limits]))


def played_ahead(evaluator: Evaluator, runs: Sequence[Run]) -> Generator[Played, None, None]:
    """Each run in order, with its policy's outcomes if a child process has found them.

    What a child fails at is left to the caller, which then gets the error.
    """
    count = min(evaluator.cores.count, len(runs)) if evaluator.cores.start_method else 1
    if count <= 1:
        yield from ((run, None) for run in runs)
        return
    cores = dataclasses.replace(evaluator.cores, count=evaluator.cores.count // count)
    theirs, children = dataclasses.replace(evaluator, rules=(), cores=cores), []
    start_runtime()
    with contextlib.ExitStack() as stack:
        for first in range(count):
            children.append(Child(cores, _serve, theirs, runs[first::count]))
            stack.callback(children[-1].kill)
        for run, child in zip(runs, itertools.cycle(children)):
            outcomes = None
            with contextlib.suppress(EOFError):
                outcomes = child.receive()
            yield run, outcomes


def _serve(pipe: Connection, evaluator: Evaluator, runs: Sequence[Run]) -> None:
    for run in runs:
        outcomes = None
        with contextlib.suppress(Exception, SystemExit):
            outcomes = evaluator(run).policy
        sys.stdout.flush()  # what the user's code has printed
        pipe.send(outcomes)
