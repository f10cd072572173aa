"""One row of a table: an experiment's seeds, scored at a budget."""

import dataclasses
import math
from collections.abc import Callable, Sequence
from typing import NamedTuple

import numpy as np

from pgrun.reports import statistics
from pgrun.reports.budgets import main_unit
from pgrun.reports.cohorts import Experiment, Values
from pgrun.reports.history import RETURN, Budget, Curve, History, Window

_FEWEST_POINTS, _MOST_POINTS, _CURVE_RESAMPLES = 100, 5000, 400

Smoother = Callable[[History, Curve, Window, str, np.ndarray], np.ndarray]


class Scoring(NamedTuple):
    """Where seeds are scored, and how they are summed up."""

    budget: Budget
    window: Window
    statistic: statistics.Statistic
    # A failed seed's return from its failure on. Dropping it would flatter the rest.
    worst: float


@dataclasses.dataclass(frozen=True)
class Band:
    points: np.ndarray
    middle: np.ndarray
    low: np.ndarray
    high: np.ndarray


class SeedGroup:
    """`shown` names the settings that tell it from the other rows."""

    def __init__(self, experiment: Experiment, shown: Sequence[str], scoring: Scoring) -> None:
        self._scoring, budget = scoring, scoring.budget
        self.all_values = experiment.values
        self.values: Values = {key: experiment.values.get(key) for key in shown}
        self.histories = [experiment.seeds[seed] for seed in sorted(experiment.seeds)]
        self.budget, self.unit = budget, main_unit(self.histories, budget)
        # This comes first, since it finds out whose updates.csv is needed and cannot be read.
        self._ends = {h: h.spent_at(budget, self.unit) for h in self.histories}
        for history in self.histories:
            history.positions(history.returns, self.unit)
        self.scored = [history for history in self.histories if history.covers(budget)]
        self.failed = sum(history.has_failed for history in self.histories)
        self.unfinished = sum(history.is_unfinished for history in self.histories)

        self.scores = np.empty(0)
        self.score = self.low = self.high = self.area = math.nan
        self.solved = self.steps_to_solve = self.best_beats = math.nan
        if any(history.is_sound_at(budget) for history in self.scored):
            self._measure()

    def _measure(self) -> None:
        statistic, areas, steps = self._scoring.statistic, [], []
        for history in self.scored:
            last = self._scoring.worst if history.has_failed else history.returns.smoothed[-1]
            areas.append(history.area(self.unit, self._ends[history], last))
            steps.append(history.steps_to_solve(self.unit, self._ends[history]))
        self.scores = self._at_budget(RETURN)
        self.score = float(statistic(self.scores))
        self.low, self.high = statistics.interval(self.scores, statistic).tolist()
        self.area = float(statistic(np.array(areas)))
        if self.all_values["env.solved_at"] is not None:
            self.solved = float(np.isfinite(steps).mean())
            # Over all seeds, solved or not, so that a setting cannot look fast by failing often.
            self.steps_to_solve = float(np.quantile(steps, 0.5, method="lower"))

    def _at_budget(self, metric: str) -> np.ndarray:
        return np.array([
            self._smoothed(h, metric, History.recent_mean, self.unit, np.array([self._ends[h]]))[0]
            for h in self.scored
        ])  # fmt: skip

    def value_of(self, metric: str) -> float:
        """A metric at the budget, over the seeds that have it there."""
        values = self._at_budget(metric) if len(self.scores) else self.scores
        values = values[np.isfinite(values)]
        return float(self._scoring.statistic(values)) if len(values) else math.nan

    def _smoothed(
        self, history: History, metric: str, smoother: Smoother, unit: str, points: np.ndarray
    ) -> np.ndarray:
        """A run that stopped at its goal keeps its last value."""
        curve = history.returns if metric == RETURN else history.curve(metric)
        values = np.full(len(points), np.nan)
        if len(curve.values):
            values = smoother(history, curve, self._scoring.window, unit, points)
        if history.has_failed and metric == RETURN:
            return np.where(points >= history.reach(unit), self._scoring.worst, values)
        return values

    def band(
        self,
        metric: str,
        unit: str,
        until: int | None = None,
        smoother: Smoother = History.centred_mean,
    ) -> Band | None:
        """Across the scored seeds, as far as all of them trained."""
        firsts = {h: h.positions(h.curve(metric), unit)[:1] for h in self.scored}
        seeds = [h for h in self.scored if h.has_failed or not h.problem]
        limits = [h.reach(unit) for h in seeds if not (h.has_failed or h.stopped_at_goal)]
        end = min(limits) if limits else max((h.reach(unit) for h in seeds), default=0)
        end = min(end, until or end)
        # Only from where every seed has a value: an evaluation says nothing of what came before it.
        start = math.ceil(np.concatenate([[1], *firsts.values()]).max())
        points = np.linspace(0, end, self._point_count(seeds, unit, end) + 1).round()
        points = np.unique(points.clip(start)) if start <= end else points[:0]
        columns = [self._smoothed(history, metric, smoother, unit, points) for history in seeds]
        values = np.array([column for column in columns if np.isfinite(column).all()]).T
        if not values.size:
            return None
        statistic = self._scoring.statistic
        return Band(
            points, statistic(values), *statistics.interval(values, statistic, _CURVE_RESAMPLES)
        )

    def _point_count(self, seeds: Sequence[History], unit: str, end: float) -> int:
        """A window that the user chose gets enough points to show all that it leaves."""
        window = self._scoring.window
        if window == Window():
            return _FEWEST_POINTS
        length = max((history.reach(window.unit) for history in seeds), default=0)
        length = end if unit == window.unit else length
        return int(np.clip(4 * length / window.size, _FEWEST_POINTS, _MOST_POINTS))

    def best_seed(self) -> History | None:
        """The highest score, from a run with a policy to open if there is one."""
        order = [self.scored[index] for index in np.argsort(-self.scores, kind="stable")]
        sound = [history for history in order if not history.has_failed]
        return max(sound, key=lambda history: history.run.has_checkpoint, default=None)
