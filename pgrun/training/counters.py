"""How far each run of a population has come, and its score."""

import math
from collections.abc import Sequence

import numpy as np

from pgrun.config.schema import BUDGETS, Settings
from pgrun.kernels.each import Layout, PerEpisode, PerRun, each_run
from pgrun.kernels.replay import is_recording
from pgrun.rollout.batch import Batch
from pgrun.score import LOST, RECENT_EPISODES, STEPS, TOTAL, sum_between, window_start
from pgrun.state import State

COUNTERS = np.dtype([
    *((kind, "i8") for kind in BUDGETS),
    *((f"max_{kind}", "f8") for kind in BUDGETS),
    ("stop_at", "f8"),
    ("first_episodes", "i8"),  # of the first batches, which stand for the untrained policy
    ("first_steps", "i8"),
    ("first_total", "f8"),
    ("first", "i8"),  # the ledger's rows at the start of the score's window,
    ("last", "i8"),  # and at its end
    ("score", "f8"),
    ("recent_return", "f8"),  # the mean of the last 100
    ("budget_used", "f8"),  # from 0 to 1
    ("done", "?"),
], align=True)  # fmt: skip
_SPARE_ROWS = 1024
_OPENING = ("first_episodes", "first_steps", "first_total")
_OPENING_EPISODES, _OPENING_STEPS = 16, 2000  # either is enough


@each_run
def _count(lengths: PerEpisode, returns: PerEpisode, own: PerRun, ledger: PerRun) -> None:
    is_short = own.episodes < _OPENING_EPISODES and own.steps < _OPENING_STEPS
    if is_short and own.first_episodes == own.episodes and lengths.sum():
        own.first_episodes += len(lengths)
        own.first_steps += lengths.sum()
        own.first_total += returns.sum()
    for index in range(len(lengths)):
        if lengths[index]:
            own.episodes += 1
            own.steps += lengths[index]
            own.updates += index == 0
            own.last += 1
            before, after = ledger[own.last - 1], ledger[own.last]
            after[STEPS], after[TOTAL] = own.steps, before[TOTAL] + returns[index]
            after[LOST] = before[LOST] + (returns[index] - (after[TOTAL] - before[TOTAL]))
    recent = max(own.last - RECENT_EPISODES, 0)
    start = window_start(ledger[recent, STEPS], own.steps, own.steps)
    while own.first + 1 < own.last and ledger[own.first + 1, STEPS] <= start:
        own.first += 1
    own.score = sum_between(ledger, own.first, own.last) / max(own.last - own.first, 1)
    own.recent_return = sum_between(ledger, recent, own.last) / max(own.last - recent, 1)
    own.budget_used = max(
        own.episodes / own.max_episodes, own.steps / own.max_steps, own.updates / own.max_updates
    )
    at_goal = own.episodes >= RECENT_EPISODES and own.recent_return >= own.stop_at
    own.done = own.budget_used >= 1 or at_goal


@each_run
def _episodes(own: PerRun, count: PerRun) -> None:
    count[0] = own.episodes


@each_run
def _follow(own: PerRun, values: PerRun, now: PerRun) -> None:
    place = min(own.budget_used, 1.0) * (len(values) - 1)
    before = min(int(place), len(values) - 2)
    share = place - before
    now[0] = values[before] * (1 - share) + values[before + 1] * share


class Counters:
    """`table` has a record of COUNTERS for each run, and `ledgers` its latest returns.

    The other arrays are views of the table's fields.
    """

    def __init__(self, runs: Sequence[Settings]) -> None:
        self.table = table = np.zeros(len(runs), COUNTERS)
        for kind in BUDGETS:
            table[f"max_{kind}"] = [getattr(run, kind) or math.inf for run in runs]
        table["stop_at"] = [math.inf if run.stop_at is None else run.stop_at for run in runs]
        self.episodes, self.steps, self.updates = (table[kind] for kind in BUDGETS)
        self.score, self.budget_used, self.done = (
            table["score"],
            table["budget_used"],
            table["done"],
        )
        self.ledgers, self._lasts = np.zeros((len(runs), 1, 3)), table["last"]
        self._every_run = Layout.no_steps(len(runs))

    def make_room(self, episodes: int) -> None:
        if max(self._lasts.tolist()) + episodes >= (rows := self.ledgers.shape[1]):
            self._begin_ledgers(self._tails(), room=episodes + _SPARE_ROWS + rows // 2)

    def add(self, batch: Batch) -> None:
        self.make_room(max(batch.counts.tolist()))
        _count(batch.layout, batch.lengths, batch.episode_returns, self.table, self.ledgers)

    def next_episodes(self) -> np.ndarray:
        """[runs]: the number of each one's."""
        if not is_recording():
            return self.episodes.copy()
        return _episodes(self._every_run, self.table, np.empty((len(self.table), 1), np.int64))[
            :, 0
        ]

    def follow(self, values: np.ndarray) -> np.ndarray:
        """[runs]: where each has got to, moving linearly through its row of `values` over its budget."""
        if values.shape[1] == 1:
            return values[:, 0]
        return _follow(self._every_run, self.table, values, np.empty((len(values), 1)))[:, 0]

    def spread(self, row: int) -> float:
        """The standard deviation of the returns in a run's score, or of its last ten."""
        first, last = self.table[["first", "last"]][row].tolist()
        rows = np.arange(max(min(first, last - 10), 0), last)
        returns = sum_between(self.ledgers[row], rows, rows + 1)
        return float(returns.std()) if np.ptp(returns) > 1e-9 * abs(returns[0]) else 0.0

    def _tails(self) -> np.ndarray:
        """The rows that are still needed, padded with zeros."""
        lasts = self._lasts
        firsts = np.minimum(self.table["first"], lasts - RECENT_EPISODES).clip(0)
        rows = firsts[:, None] + np.arange((lasts - firsts).max() + 1)
        tails = self.ledgers[np.arange(len(rows))[:, None], rows.clip(max=lasts[:, None])]
        return np.where((rows <= lasts[:, None])[..., None], tails, 0)

    def _begin_ledgers(self, tails: np.ndarray, room: int) -> None:
        self.ledgers = np.pad(tails, [(0, 0), (0, room), (0, 0)])
        self.table["first"], self.table["last"] = 0, tails[:, :, STEPS].argmax(1)
        nothing = self._every_run
        _count(nothing, nothing.lengths, np.zeros(len(self.table)), self.table, self.ledgers)

    def state(self) -> State:
        counts = np.stack([self.episodes, self.steps, self.updates], axis=1)
        opening = np.stack([self.table[name] for name in _OPENING], axis=1)
        return {"counts": counts, "opening": opening, "ledger": self._tails()}

    def load_state(self, state: State) -> None:
        self.episodes[:], self.steps[:], self.updates[:] = state["counts"].T
        for name, values in zip(_OPENING, state["opening"].T, strict=True):
            self.table[name] = values
        self._begin_ledgers(state["ledger"], room=0)
