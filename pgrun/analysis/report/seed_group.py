"""One row of a table: an experiment's seeds, scored at a budget."""

import dataclasses
import math
from collections.abc import Sequence

import numpy as np

from pgrun.analysis import statistics
from pgrun.analysis.report.budgets import main_unit
from pgrun.analysis.report.cohorts import Experiment, Values
from pgrun.analysis.report.curves import RETURN, Budget, History
from pgrun.analysis.statistics import interquartile_mean
from pgrun.text import spelled

_CURVE_POINTS, _CURVE_RESAMPLES = 100, 400


@dataclasses.dataclass(frozen=True)
class Band:
    points: np.ndarray
    middle: np.ndarray
    low: np.ndarray
    high: np.ndarray


class SeedGroup:
    """`shown` names the settings that tell it from the other rows.

    A failed seed takes the return `worst` from its failure on. Dropping it would flatter the rest.
    """

    def __init__(
        self, experiment: Experiment, shown: Sequence[str], budget: Budget, worst: float
    ) -> None:
        self.all_values = experiment.values
        self.values: Values = {key: experiment.values.get(key) for key in shown}
        self.histories = [experiment.seeds[seed] for seed in sorted(experiment.seeds)]
        self.budget, self.unit, self._worst = budget, main_unit(self.histories, budget), worst
        # This comes first, since it finds out whose updates.csv is needed and cannot be read.
        ends = {h: h.spent_at(budget, self.unit) for h in self.histories}
        for history in self.histories:
            history.positions(history.returns, self.unit)
        self.scored = [history for history in self.histories if history.covers(budget)]
        self.failed = sum(history.has_failed for history in self.histories)
        self.unfinished = sum(history.is_unfinished for history in self.histories)

        self.scores = np.empty(0)
        self.score = self.low = self.high = self.area = math.nan
        self.solved = self.steps_to_solve = self.best_beats = math.nan
        if len(self.scored) > self.failed:
            self._measure([ends[history] for history in self.scored])

    @property
    def label(self) -> str:
        return " ".join(f"{key}={spelled(v)}" for key, v in self.values.items()) or "all seeds"

    def _measure(self, ends: Sequence[float]) -> None:
        scores, areas, steps = [], [], []
        for history, end in zip(self.scored, ends, strict=True):
            scores.append(self._smoothed(history, RETURN, self.unit, np.array([end]))[0])
            last = self._worst if history.has_failed else history.returns.smoothed[-1]
            areas.append(history.area(self.unit, end, last))
            steps.append(history.steps_to_solve(self.unit, end))
        self.scores = np.array(scores)
        self.score = float(interquartile_mean(self.scores))
        self.low, self.high = statistics.interval(self.scores, interquartile_mean).tolist()
        self.area = float(interquartile_mean(np.array(areas)))
        if self.all_values["env.solved_at"] is not None:
            self.solved = float(np.isfinite(steps).mean())
            # Over all seeds, solved or not, so that a setting cannot look fast by failing often.
            self.steps_to_solve = float(np.quantile(steps, 0.5, method="lower"))

    def _smoothed(self, history: History, metric: str, unit: str, points: np.ndarray) -> np.ndarray:
        """A run that stopped at its goal keeps its last value."""
        curve = history.returns if metric == RETURN else history.curve(metric)
        values = np.full(len(points), np.nan)
        if len(curve.values):
            values = history.smoothed_at(curve, unit, points)
        if history.has_failed and metric == RETURN:
            return np.where(points >= history.reach(unit), self._worst, values)
        return values

    def band(
        self, metric: str, unit: str, statistic: statistics.Statistic = interquartile_mean
    ) -> Band | None:
        """Across the scored seeds, as far as all of them trained."""
        firsts = {h: h.positions(h.curve(metric), unit)[:1] for h in self.scored}
        seeds = [h for h in self.scored if h.has_failed or not h.problem]
        limits = [h.reach(unit) for h in seeds if not (h.has_failed or h.stopped_at_goal)]
        end = min(limits) if limits else max((h.reach(unit) for h in seeds), default=0)
        points = np.unique(np.linspace(0, end, _CURVE_POINTS + 1)[1:].round().clip(1))
        # Only from where every seed has a value: an evaluation says nothing of what came before it.
        points = points[points >= np.concatenate([[0], *firsts.values()]).max()]
        columns = [self._smoothed(history, metric, unit, points) for history in seeds]
        values = np.array([column for column in columns if np.isfinite(column).all()]).T
        if not values.size:
            return None
        return Band(
            points, statistic(values), *statistics.interval(values, statistic, _CURVE_RESAMPLES)
        )

    def best_seed(self) -> History | None:
        """The highest score, from a run with a policy to open if there is one."""
        if not len(self.scores):
            return None
        order = [self.scored[index] for index in np.argsort(-self.scores, kind="stable")]
        sound = [history for history in order if not history.has_failed]
        return next((history for history in sound if history.run.has_checkpoint), sound[0])
