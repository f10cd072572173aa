"""Share a sweep's evaluations among the cores."""

import contextlib
import dataclasses
import sys
from collections.abc import Callable, Sequence
from itertools import pairwise
from multiprocessing.connection import Connection
from pathlib import Path

from pgrun.analysis.evaluation.result import Evaluation, Evaluator
from pgrun.kernels.link import start_runtime
from pgrun.store.run import Run
from pgrun.system.processes import Child


def evaluate_ahead(evaluator: Evaluator, runs: Sequence[Run]) -> Callable[[Run], Evaluation]:
    """A function that stands in for `evaluator` on these runs.

    Child processes do the work now. What they fail at is done again here, so that its error is raised.
    """
    count = min(evaluator.cores.count, len(runs)) if evaluator.cores.start_method else 1
    done = _in_children(evaluator, runs, count) if count > 1 else {}
    return lambda run: done.get(run.path) or evaluator(run)


def _in_children(evaluator: Evaluator, runs: Sequence[Run], count: int) -> dict[Path, Evaluation]:
    by_seed = sorted(runs, key=lambda run: run.settings.seed)  # a rule plays each seed once
    cores = dataclasses.replace(evaluator.cores, count=evaluator.cores.count // count)
    theirs, children = dataclasses.replace(evaluator, cores=cores), []
    done: dict[Path, Evaluation] = {}
    start_runtime()
    with contextlib.ExitStack() as stack:
        for first, stop in pairwise(len(runs) * part // count for part in range(count + 1)):
            children.append(Child(cores, _serve, theirs, by_seed[first:stop]))
            stack.callback(children[-1].kill)
        for child in children:
            with contextlib.suppress(EOFError):
                done |= child.receive()
    return done


def _serve(pipe: Connection, evaluator: Evaluator, runs: Sequence[Run]) -> None:
    done = {}
    for run in runs:
        with contextlib.suppress(Exception, SystemExit):
            done[run.path] = evaluator(run)
    sys.stdout.flush()  # what the user's code has printed
    pipe.send(done)
