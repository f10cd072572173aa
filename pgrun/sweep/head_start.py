"""On a first run, a spare core compiles the kernels that learn while this one compiles those that act.

They meet only in the cache on disk. If the other is late or fails, this one compiles them itself.
"""

import contextlib
from collections.abc import Callable, Iterator
from multiprocessing.connection import Connection

import numpy as np

from pgrun.kernels.each import Layout
from pgrun.kernels.threads import Threads
from pgrun.policy.mlp import CompiledMlp
from pgrun.policy.network import Architecture
from pgrun.system.processes import Child, Cores
from pgrun.updates.optimisers import Optimiser, norms


@contextlib.contextmanager
def head_start(cores: Cores) -> Iterator[Callable[[], None]]:
    """Yields the function that starts it."""
    with contextlib.ExitStack() as stack:

        def start() -> None:
            if cores.count > 1 and cores.start_method:
                stack.callback(Child(cores, _learn_from_nothing).kill)

        yield start


def _learn_from_nothing(_: Connection) -> None:
    """One step on the smallest network. A kernel's code is the same for any size."""
    network = CompiledMlp(Architecture([1, 1], "relu"), np.zeros((1, 2)), 0, Threads())
    layout, zeros = Layout.of_steps(1), np.zeros((1, 1), np.float32)
    gradient = network.vjp(zeros, layout, zeros)
    norms(gradient, layout)
    Optimiser("adam", network).ascend(gradient, layout, np.zeros(1))
    network.forward(zeros, layout)
