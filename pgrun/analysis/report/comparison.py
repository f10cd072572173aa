"""Group runs by the settings that differ, and rank the groups fairly."""

import dataclasses
import math
from collections import defaultdict
from collections.abc import Sequence
from typing import Any

import numpy as np

from pgrun.analysis import statistics
from pgrun.analysis.report.curves import RETURN, History
from pgrun.analysis.statistics import FEWEST_FOR_INTERVAL, interquartile_mean
from pgrun.config.schema import defining_values
from pgrun.errors import UsageError, suggest
from pgrun.text import shown_path, spelled

_CURVE_POINTS, _CURVE_RESAMPLES = 100, 400
_PLENTY_OF_SEEDS = 10
_CHANGES_THE_TASK = ("env.max_episode_steps", "env.kwargs", "env.wrappers")


@dataclasses.dataclass
class SeedGroup:
    """One combination of the settings that differ, with all its seeds."""

    values: dict[str, Any]
    histories: list[History]
    scores: np.ndarray = dataclasses.field(default_factory=lambda: np.empty(0))
    score: float = math.nan
    low: float = math.nan
    high: float = math.nan
    area: float = math.nan
    solved: float = math.nan
    steps_to_solve: float = math.nan
    best_beats: float = math.nan

    @property
    def label(self) -> str:
        return (
            " ".join(f"{key}={spelled(value)}" for key, value in self.values.items()) or "all seeds"
        )

    @property
    def counted(self) -> list[History]:
        """A run that has not started says nothing; one that failed at once does."""
        return [h for h in self.histories if h.has_failed or h.reach("episodes")]

    @property
    def failed(self) -> int:
        return sum(history.has_failed for history in self.histories)

    @property
    def unfinished(self) -> int:
        return sum(h.summary.status not in ("finished", "failed") for h in self.histories)


@dataclasses.dataclass(frozen=True)
class Band:
    points: np.ndarray
    middle: np.ndarray
    low: np.ndarray
    high: np.ndarray


def _values(history: History) -> dict[str, Any]:
    values = defining_values(history.run.settings)
    for key in ("baseline", "net", "loss"):
        values[key] = values.pop(f"{key}._target_") or values.get(f"{key}.name")
        values.pop(f"{key}.name", None)
    del values["seed"]
    return values


class Comparison:
    """The runs of one environment. `groups` is in order of rank."""

    def __init__(
        self, histories: Sequence[History], axis: str | None, best_over: str | None = None
    ) -> None:
        self.env_id = histories[0].run.settings.env.id
        self.axis = axis or (
            "steps" if all(h.run.settings.steps for h in histories) else "episodes"
        )
        self.notes: list[str] = []
        self.groups = self._group(histories)
        self.budget = self._common_budget()
        # A failed seed takes this from its failure on. Dropping it would flatter its setting.
        lows = [h.returns.smoothed.min() for h in histories if h.reach("episodes")]
        self._worst = min(lows, default=math.nan)
        for group in self.groups:
            self._measure(group)
        self.groups.sort(key=lambda s: (math.isnan(s.score), *np.nan_to_num([-s.score, -s.area])))
        self.all_groups = self.groups
        if best_over:
            self._keep_best(best_over)
        best = self.groups[0]
        for other in self.groups[1:]:
            if len(other.scores):
                other.best_beats = statistics.chance_of_beating(best.scores, other.scores)
        self._add_notes()

    def _group(self, histories: Sequence[History]) -> list[SeedGroup]:
        values = [_values(history) for history in histories]
        keys = dict.fromkeys(key for run in values for key in run)
        self.varied = [key for key in keys if len({repr(run.get(key)) for run in values}) > 1]
        for key in (
            "net.hidden",
            "net.activation",
        ):  # left out where the network's name implies them
            names = {run["net"] for run in values}
            if key in self.varied and len({(run["net"], repr(run[key])) for run in values}) == len(
                names
            ):
                self.varied.remove(key)
        groups: dict[str, tuple[dict[str, Any], dict[int, History]]] = {}
        for history, run in sorted(
            zip(histories, values, strict=True), key=lambda pair: pair[0].reach("steps")
        ):
            own = {key: run.get(key) for key in self.varied}
            groups.setdefault(repr(own), (own, {}))[1][history.run.settings.seed] = history
        ranked = [
            SeedGroup(own, [seeds[s] for s in sorted(seeds)])
            for _, (own, seeds) in sorted(groups.items())
        ]
        if repeats := len(histories) - sum(len(group.histories) for group in ranked):
            self.notes.append(
                f"Runs that repeat another's settings and seed are counted once: {repeats} left out."
            )
        return ranked

    def _common_budget(self) -> float:
        counted = [history for group in self.groups for history in group.counted]
        furthest = max((history.reach(self.axis) for history in counted), default=0.0)
        limiting = [h for h in counted if not (h.has_failed or h.stopped_at_goal)]
        if not limiting:
            return furthest
        shortest = min(limiting, key=lambda history: history.reach(self.axis))
        if (budget := shortest.reach(self.axis)) < 0.9 * furthest:
            self.notes.append(
                f"Some runs went on to {furthest:,.0f} {self.axis}. "
                f"All are compared where the shortest ends: {shown_path(shortest.run.path)}"
            )
        return budget

    def _after_the_end(self, history: History) -> float:
        return self._worst if history.has_failed else history.returns.smoothed[-1]

    def table(self, group: SeedGroup, metric: str, points: np.ndarray) -> np.ndarray:
        """[points, seeds] of a smoothed metric. A run that stopped at its goal keeps its last value."""
        columns = []
        for history in group.counted:
            curve = history.returns if metric == RETURN else history.curve(metric)
            column = (
                curve.at(self.axis, points) if len(curve.values) else np.full(len(points), np.nan)
            )
            if history.has_failed and metric == RETURN:
                column = np.where(points >= history.reach(self.axis), self._worst, column)
                column[np.isnan(column)] = self._worst
            if np.isfinite(column).all():
                columns.append(column)
        return np.array(columns).reshape(-1, len(points)).T

    def band(
        self, group: SeedGroup, metric: str, statistic: statistics.Statistic = interquartile_mean
    ) -> Band | None:
        points = np.unique(np.linspace(0, self.budget, _CURVE_POINTS + 1)[1:].round().clip(1))
        # Only from where every seed has a value: an evaluation says nothing of what came before it.
        firsts = [getattr(h.curve(metric), self.axis)[:1] for h in group.counted]
        points = points[points >= np.concatenate([[0], *firsts]).max()]
        if not len(points) or not (values := self.table(group, metric, points)).size:
            return None
        return Band(
            points, statistic(values), *statistics.interval(values, statistic, _CURVE_RESAMPLES)
        )

    def _measure(self, group: SeedGroup) -> None:
        counted = group.counted
        if all(history.has_failed for history in counted) or not self.budget:
            return
        group.scores = self.table(group, RETURN, np.array([self.budget]))[0]
        group.score = float(interquartile_mean(group.scores))
        group.low, group.high = statistics.interval(group.scores, interquartile_mean).tolist()
        areas = [h.area(self.axis, self.budget, self._after_the_end(h)) for h in counted]
        group.area = float(interquartile_mean(np.array(areas)))
        if counted[0].run.settings.env.solved_at is not None:
            steps = np.array([h.steps_to_solve(self.axis, self.budget) for h in counted])
            group.solved = float(np.isfinite(steps).mean())
            # Over all seeds, solved or not, so that a setting cannot look fast by failing often.
            group.steps_to_solve = float(np.quantile(steps, 0.5, method="lower"))

    def _keep_best(self, key: str) -> None:
        if key not in self.varied:
            hint = suggest(key, self.varied) if self.varied else "No setting does."
            raise UsageError(f"--best-over {key}: it does not vary among these runs. {hint}")
        best: dict[str, SeedGroup] = {}
        for group in self.groups:
            best.setdefault(repr([v for k, v in group.values.items() if k != key]), group)
        self.groups = list(best.values())
        self.notes.append(
            f"Each row is at its best {key}. The same seeds chose and scored it, which flatters it."
        )

    def _add_notes(self) -> None:
        if tasks := [key for key in self.varied if key.startswith(_CHANGES_THE_TASK)]:
            self.notes.append(f"{', '.join(tasks)} differs, so these rows may be different tasks.")
        if any(group.failed for group in self.groups):
            self.notes.append(
                "From its failure on, a failed seed counts as the worst return that any run had."
            )
        fewest = min((len(s.scores) for s in self.groups if len(s.scores)), default=0)
        if fewest < FEWEST_FOR_INTERVAL:
            self.notes.append(
                f"Too few seeds: an interval needs {FEWEST_FOR_INTERVAL}, and differences may be luck. "
                f"Use num_seeds={_PLENTY_OF_SEEDS} or more."
            )
        elif fewest < _PLENTY_OF_SEEDS:
            self.notes.append(
                f"With fewer than {_PLENTY_OF_SEEDS} seeds, intervals tend to be too narrow."
            )

    def verdict(self) -> str | None:
        ranked = [group for group in self.groups if len(group.scores)]
        if len(ranked) < 2:
            return None
        best, second = ranked[:2]
        if min(len(best.scores), len(second.scores)) < FEWEST_FOR_INTERVAL:
            return f"Highest: {best.label}, on too few seeds to say that it is better."
        draws = [
            statistics.bootstrap(s.scores, interquartile_mean, seed=n)
            for n, s in enumerate(ranked[:2])
        ]
        chance = statistics.chance_of_beating(*draws)
        reading = "a clear lead" if chance >= 0.975 else "which is not a clear lead"
        return (
            f"Best: {best.label}. "
            f"It is ahead of the runner-up in {chance:.0%} of bootstrap draws, {reading}."
        )


def compare(
    histories: Sequence[History], axis: str | None = None, best_over: str | None = None
) -> list[Comparison]:
    """One comparison for each environment, since returns from different ones cannot be ranked."""
    by_env = defaultdict(list)
    for history in histories:
        by_env[history.run.settings.env.id].append(history)
    return [Comparison(group, axis, best_over) for group in by_env.values()]
