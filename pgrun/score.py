"""A run's score: the mean return over a window of its latest episodes.

Summaries, tables, curves, TensorBoard, tuners and `best` all use it. These functions serve kernels,
on single numbers, and reports, on arrays.
"""

from typing import Any

import numpy as np

# Gymnasium's window. `solved` and `stop_at` keep to it.
RECENT_EPISODES = 100
# A ledger's row n has the sum of the first n values, what rounding has lost of it, and their steps.
TOTAL, LOST, STEPS = range(3)


def window_start(steps_before_recent: Any, steps_now: Any, steps_of_run: Any) -> Any:
    """The window holds the episodes that end after this many steps.

    They are the last 100, widened to 2% of the run's steps if they are less, and narrowed to a fifth
    if they are more. So a score is neither a few coin flips, nor the mean of a whole short run.
    """
    earliest, latest = steps_now - steps_of_run / 5, steps_now - steps_of_run / 50
    return np.minimum(np.maximum(steps_before_recent, earliest), latest)


def ledger_of(values: np.ndarray) -> np.ndarray:
    """With its steps left at 0."""
    ledger = np.zeros((len(values) + 1, 3))
    ledger[1:, TOTAL] = values.cumsum()
    ledger[1:, LOST] = (values - (ledger[1:, TOTAL] - ledger[:-1, TOTAL])).cumsum()
    return ledger


def sum_between(ledger: np.ndarray, first: Any, last: Any) -> Any:
    """Of `values[first:last]`. One huge value before `first` does not swamp it."""
    return (ledger[last, TOTAL] - ledger[first, TOTAL]) + (ledger[last, LOST] - ledger[first, LOST])
