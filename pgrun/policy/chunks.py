"""Run one run's network on a chunk of the batch at a time, which bounds memory and uses all cores.

Where the cuts fall, and the order of the sums, depend on the batch alone. So the number of threads
changes no result.
"""

import functools
import threading
from collections.abc import Callable, Iterator
from itertools import pairwise
from typing import Any

import numpy as np

from pgrun.kernels.each import Layout
from pgrun.kernels.threads import Threads
from pgrun.policy.network import Act, Linearised, Network, Wrapped
from pgrun.state import State

# In multiply-adds: the size of a chunk when learning, and when acting.
_LEARNING_WORK, _ACTING_WORK = 2**28, 2**25
_FEWEST_STEPS, _MOST_STEPS, _FEWEST_ACTING = 64, 2**16, 4
_COST_OF_AN_INPUT = 100  # so that a cheap network on huge images gets small chunks too


class InChunks(Wrapped):
    """`scale` makes the chunks larger, for a GPU."""

    def __init__(self, network: Network, input_size: int, threads: Threads, scale: int = 1) -> None:
        super().__init__(network)
        cost, self._threads = max(network.step_cost, _COST_OF_AN_INPUT * input_size), threads
        self._learning_steps = scale * min(max(_LEARNING_WORK // cost, _FEWEST_STEPS), _MOST_STEPS)
        self._acting_steps = scale * max(_ACTING_WORK // cost, _FEWEST_ACTING)
        self._twins: dict[int, Network] = {}  # by thread
        self._caller = threading.get_ident()

    def forward(self, inputs: np.ndarray, layout: Layout) -> np.ndarray:
        def job(rows: slice, part: Layout) -> np.ndarray:
            return self._own().forward(np.asarray(inputs[rows]), part)

        return np.concatenate([*self._each(job, self._cut(layout))])

    def vjp(self, inputs: np.ndarray, layout: Layout, slopes: np.ndarray) -> np.ndarray:
        def job(rows: slice, part: Layout) -> np.ndarray:
            return self._own().vjp(np.asarray(inputs[rows]), part, slopes[rows])

        return functools.reduce(np.ndarray.__iadd__, self._each(job, self._cut(layout)))

    def linearised(self, inputs: np.ndarray, layout: Layout) -> Linearised:
        """Several chunks' hidden values would take too much memory, so they are computed again."""
        if len(chunks := self._cut(layout)) == 1:
            return self.inner.linearised(np.asarray(inputs), layout)

        def jvp(direction: np.ndarray) -> np.ndarray:
            def job(rows: slice, part: Layout) -> np.ndarray:
                return self._own().linearised(np.asarray(inputs[rows]), part).jvp(direction)

            return np.concatenate([*self._each(job, chunks)])

        vjp = functools.partial(self.vjp, inputs, layout)
        return Linearised(self.forward(inputs, layout), vjp, jvp)

    def frozen(self) -> Act:
        whole, actor_of = self.inner.frozen(), functools.cache(lambda network: network.frozen())

        def act(
            inputs: np.ndarray, layout: Layout, memory: np.ndarray
        ) -> tuple[np.ndarray, np.ndarray]:
            if len(inputs) <= self._acting_steps:
                return whole(inputs, layout, memory)
            results = self._each(
                lambda rows, part: actor_of(self._own())(inputs[rows], part, memory[rows]),
                _even_chunks(len(inputs), self._acting_steps),
            )
            outputs, features = zip(*results, strict=True)
            return np.concatenate(outputs), np.concatenate(features)

        return act

    def _own(self) -> Network:
        """The network that this thread may use."""
        if self._threads.count == 1 or (thread := threading.get_ident()) == self._caller:
            return self.inner
        if thread not in self._twins:
            self._twins[thread] = self.inner.twin()
        return self._twins[thread]

    def _cut(self, layout: Layout) -> list[tuple[slice, Layout]]:
        if not self.has_memory:
            return _even_chunks(int(layout.lengths.sum()), self._learning_steps)
        # An episode stays whole, in the chunk where it starts.
        starts = layout.first_steps
        firsts = np.unique(starts // self._learning_steps, return_index=True)[1]
        return [
            (slice(starts[first], starts[first] + lengths.sum()), Layout.of_episodes(lengths))
            for first, lengths in zip(firsts, np.split(layout.lengths, firsts[1:]), strict=True)
        ]

    def _each[Result](
        self, job: Callable[[slice, Layout], Result], chunks: list[tuple[slice, Layout]]
    ) -> Iterator[Result]:
        return self._threads.in_order(lambda chunk: job(*chunk), chunks)

    def load_state(self, state: State) -> None:
        super().load_state(state)
        self._twins.clear()  # they have their own copies of what is not trained


def _even_chunks(steps: int, most: int) -> list[tuple[slice, Layout]]:
    count = -(-steps // most)
    bounds = pairwise(steps * chunk // count for chunk in range(count + 1))
    return [(slice(first, stop), Layout.of_steps(stop - first)) for first, stop in bounds]


# Larger observations are deferred, and a critic reads the policy's features in their place.
LARGE_OBSERVATION = 1024


class Deferred:
    """Stands for the array `make(rows)`, since as float32, images take four times their size.

    Indexing picks some rows, and `np.asarray` makes them.
    """

    def __init__(self, make: Callable[[np.ndarray], np.ndarray], rows: np.ndarray) -> None:
        self._make, self._rows = make, rows

    def __len__(self) -> int:
        return len(self._rows)

    def __getitem__(self, chosen: slice | np.ndarray) -> "Deferred":
        return Deferred(self._make, self._rows[chosen])

    def __array__(self, dtype: Any = None, copy: Any = None) -> np.ndarray:
        return self._make(self._rows)
