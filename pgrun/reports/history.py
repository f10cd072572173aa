"""One run's logs as curves, and their means over a window."""

import dataclasses
import math
from functools import cached_property
from typing import Any, NamedTuple

import numpy as np

from pgrun.config.schema import SUCCESS, Budget
from pgrun.messages import UsageError
from pgrun.score import RECENT_EPISODES, ledger_of, sum_between, window_start
from pgrun.store.run import EPISODES, UPDATES, Run
from pgrun.store.tables import INFO, Table, read_table
from pgrun.text import shown_path


class Window(NamedTuple):
    """One that the user chose. Without a `size` it is the score's own, which varies along a run."""

    size: int = 0
    unit: str = "episodes"


def means_between(values: np.ndarray, first: np.ndarray, last: np.ndarray) -> np.ndarray:
    """The mean of each `values[first:last]`, or NaN where that is empty."""
    return sum_between(ledger_of(values), first, last) / np.where(
        last > first, last - first, np.nan
    )


def centred_means(times: np.ndarray, values: np.ndarray, size: Any, at: np.ndarray) -> np.ndarray:
    """A moving mean around each of `at`, which keeps a straight line straight.

    `times` holds each value's episode or update number, in order, and `at` some of them.
    Near either end the window is cut short, and a plain mean would bend towards the middle. So each
    value is read off the least-squares line through its window, which in a whole one is the mean.
    """
    starts, ends = (
        np.array([times.searchsorted(at + offset, side) for side in ("left", "right")])
        for offset in (-size / 2, size / 2)
    )

    def total(terms: np.ndarray) -> np.ndarray:
        """Over each window, doubled. A value right on the edge counts half."""
        if terms.dtype.kind == "f":
            return sum_between(ledger_of(terms), starts, ends).sum(0)
        sums = np.concatenate([[0], terms.cumsum()])
        return (sums[ends] - sums[starts]).sum(0)

    count, time_sum = (ends - starts).sum(0), total(times)
    mean = total(values) / count
    # Measured from `at` while they are whole numbers, which keeps them exact in a long run.
    offset = (time_sum - count * at) / count
    variance = (total(times**2) - 2 * at * time_sum + count * at**2) / count - offset**2
    covariance = total(times * values) / count - (at + offset) * mean
    slope = covariance / np.where(variance > 0, variance, np.inf)
    return (mean - slope * offset).clip(values.min(), values.max())


RETURN, LENGTH, SUCCESS_RATE = "episode/return", "episode/length", INFO + SUCCESS
EPISODE_METRICS = {RETURN: "episode_return", LENGTH: "episode_length"}


@dataclasses.dataclass(frozen=True)
class Curve:
    """A metric's values, and the episodes and steps that had been played at each."""

    episodes: np.ndarray
    steps: np.ndarray
    values: np.ndarray

    @cached_property
    def smoothed(self) -> np.ndarray:
        """The mean of the values logged over the latest 100 episodes."""
        first = self.episodes.searchsorted(self.episodes - RECENT_EPISODES, "right")
        return means_between(self.values, first, np.arange(1, len(first) + 1))


class History:
    """A log that is missing or unreadable counts as empty, and `problem` says why."""

    def __init__(self, run: Run) -> None:
        self.run, self.summary = run, run.read_summary()
        self.has_failed = self.summary.status == "failed"
        self.after_failure = math.nan  # the return that it counts as from then on
        self.problem: str | None = None
        try:
            self._episodes = self._read(EPISODES)
        except UsageError as error:
            self._episodes, self.problem = {}, str(error)
        self.returns = self._curve(RETURN)

    def _read(self, name: str) -> Table:
        path, summary = self.run.path / name, self.summary
        # "pending" with a log means that summary.json was deleted.
        table = read_table(path, is_complete=summary.status in ("finished", "pending"))
        logged = table["episode"][-1] if len(table.get("episode", ())) else 0
        if not logged and summary.episodes:
            raise UsageError(f"{shown_path(path)} is {'empty' if path.exists() else 'missing'}.")
        if logged < summary.episodes and summary.status == "finished":
            raise UsageError(
                f"{shown_path(path)} ends at episode {logged:,.0f} of {summary.episodes:,}. "
                "Save it with all its rows."
            )
        return table

    @cached_property
    def _updates(self) -> Table:
        try:
            return self._read(UPDATES)
        except UsageError as error:
            self.problem = self.problem or str(error)
            return {}

    def info_metrics(self) -> list[str]:
        return [name for name in self._episodes if name.startswith(INFO)]

    def update_metrics(self) -> list[str]:
        return [name for name in self._updates if "/" in name]

    def curve(self, metric: str) -> Curve:
        return self.returns if metric == RETURN else self._curve(metric)

    def _curve(self, metric: str) -> Curve:
        is_per_episode = metric in EPISODE_METRICS or metric.startswith(INFO)
        table = self._episodes if is_per_episode else self._updates
        values = table.get(EPISODE_METRICS.get(metric, metric))
        if metric == SUCCESS_RATE and table:
            # An environment may tell of success only when it succeeds, which some runs never do.
            values = np.zeros(len(table["episode"])) if values is None else np.nan_to_num(values)
        if values is None:
            return Curve(*np.empty((3, 0)))
        logged = np.isfinite(values)
        return Curve(table["episode"][logged], table["steps"][logged], values[logged])

    def positions(self, curve: Curve, unit: str) -> np.ndarray:
        """Where each value lies. A batch's episodes share its update out evenly between them."""
        return self._updates_at(curve.episodes) if unit == "updates" else getattr(curve, unit)

    def _updates_at(self, episodes: np.ndarray) -> np.ndarray:
        if size := self.run.settings.episodes_per_update:
            return episodes / size
        ends = np.concatenate([[0], self._updates.get("episode", [])])
        return np.interp(episodes, ends, np.arange(len(ends)))

    def _times(self, episodes: np.ndarray, window: Window) -> np.ndarray:
        """The number of each episode, or of its update, as the window counts."""
        times = np.ceil(self._updates_at(episodes)) if window.unit == "updates" else episodes
        return times.astype(np.int64)

    def played_at(self, unit: str, points: Any) -> np.ndarray:
        """The episodes that had ended at each point, but at least the first."""
        return self.positions(self.returns, unit).searchsorted(points, "right").clip(1)

    def scored_episodes(self, played: np.ndarray, of_run: float = 0) -> np.ndarray:
        """In the score's window after so many episodes, if the run has `of_run` steps, or ends there."""
        steps = np.concatenate([[0], self.returns.steps])
        now = steps[played]
        start = window_start(steps[(played - RECENT_EPISODES).clip(0)], now, of_run or now)
        return played + 1 - steps.searchsorted(start, "right").clip(1)

    def recent_mean(
        self, curve: Curve, window: Window, unit: str, points: np.ndarray
    ) -> np.ndarray:
        """Over the window that ends at each point, or at the first episode if that is later."""
        played = self.played_at(unit, points)
        starts = self._times(played, window) - (window.size or self.scored_episodes(played))
        first = self._times(curve.episodes, window).searchsorted(starts, "right")
        return means_between(curve.values, first, curve.episodes.searchsorted(played, "right"))

    def centred_mean(
        self, curve: Curve, window: Window, unit: str, points: np.ndarray
    ) -> np.ndarray:
        """For drawing: around each point, with straight lines between values that lie far apart."""
        times = self._times(curve.episodes, window)
        positions = times if unit == window.unit else self.positions(curve, unit)
        nearest = np.unique((positions.searchsorted(points, "right") - 1).clip(0))
        sizes: Any = window.size
        if not sizes:  # near the start, that of the first window which is whole
            steps = self.returns.steps
            whole = steps.searchsorted(steps[-1] / np.array([50, 5])) + 1
            played = times[nearest].clip(np.clip(RECENT_EPISODES, *whole), len(steps))
            sizes = self.scored_episodes(played, of_run=steps[-1])
        means = centred_means(times, curve.values, sizes, times[nearest])
        return np.interp(points, positions[nearest], means)

    def agrees_with(self, other: "History") -> bool:
        """As far as both go. A spreadsheet may have rounded one of them."""
        count = min(len(self.returns.values), len(other.returns.values))
        return np.allclose(
            self.returns.values[:count], other.returns.values[:count], rtol=1e-4, atol=0
        )

    def reach(self, unit: str) -> float:
        if not len(self.returns.values):
            return 0.0
        if unit == "updates" and self.summary.status == "finished" and self.summary.updates:
            return self.summary.updates  # which saves reading updates.csv
        return float(self.positions(self.returns, unit)[-1])

    def share_of(self, budget: Budget) -> float:
        return max(self.reach(unit) / amount for unit, amount in budget.items())

    @cached_property
    def stopped_at_goal(self) -> bool:
        goal, status = self.run.settings.stop_at, self.summary.status
        if goal is None or status not in ("finished", "pending"):
            return False
        if len(self.returns.values) < RECENT_EPISODES:
            return False
        # The summary's figure is exact, and the log's rounded.
        return self.summary.has_reached(goal) or self.returns.smoothed[-1] >= goal

    def covers(self, budget: Budget) -> bool:
        """Whether the run has a score at `budget`. One that ended early for good does."""
        if self.has_failed:
            return True
        return (self.stopped_at_goal or self.share_of(budget) >= 1) and not self.problem

    def is_sound_at(self, budget: Budget) -> bool:
        """Whether it has a score of its own at `budget`, even if it failed later."""
        return self.share_of(budget) > 1 if self.has_failed else self.covers(budget)

    @property
    def is_unfinished(self) -> bool:
        if self.summary.status == "pending":
            return not self.covers(self.run.settings.budget)
        # A finished run falls short if it was then given a larger budget.
        return self.summary.status not in ("finished", "failed") or not (
            self.problem or self.covers(self.run.settings.budget)
        )

    def spent_at(self, budget: Budget, unit: str) -> float:
        """Where `budget` ran out for this run, in `unit`, which is one of its units."""
        points: list[float] = [budget[unit]]
        for other, amount in budget.items():
            if other != unit and self.reach(other) >= amount:
                within = int(self.positions(self.returns, other).searchsorted(amount, "right"))
                points.append(self.positions(self.returns, unit)[max(within - 1, 0)])
        return float(min(points))

    def steps_to_solve(self, unit: str, end: float) -> float:
        """When the mean of 100 returns first reached the mark. Infinite if not by `end`."""
        curve, mark = self.returns, self.run.settings.env.solved_at
        if mark is None:
            return math.inf
        eligible = (curve.episodes >= RECENT_EPISODES) & (self.positions(curve, unit) <= end)
        solved = curve.steps[eligible & (curve.smoothed >= mark)]
        return float(solved[0]) if len(solved) else math.inf

    def area(self, unit: str, end: float, after: float) -> float:
        """The area under the raw return curve up to `end`, divided by `end`. Past the run, it is `after`."""
        edges = np.concatenate([[0], self.positions(self.returns, unit)]).clip(max=end)
        inside = float(np.diff(edges) @ self.returns.values)
        return (inside + (end - edges[-1]) * after) / end
