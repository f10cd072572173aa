"""One run's logs as curves."""

import dataclasses
import math
from functools import cached_property

import numpy as np

from pgrun.config.schema import RECENT_EPISODES
from pgrun.store.run import EPISODES, UPDATES, Run
from pgrun.store.tables import read_table

RETURN = "episode/return"
EPISODE_METRICS = {RETURN: "episode_return", "episode/length": "episode_length"}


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
        sums = np.concatenate([[0], self.values.cumsum()])
        return (sums[1:] - sums[first]) / (np.arange(1, len(sums)) - first)

    def at(self, axis: str, points: np.ndarray) -> np.ndarray:
        """The smoothed value last logged by each point; before the first, the first."""
        return self.smoothed[(getattr(self, axis).searchsorted(points, "right") - 1).clip(0)]


class History:
    def __init__(self, run: Run) -> None:
        self.run, self.summary = run, run.read_summary()
        self._episodes = self._read(EPISODES)
        self.returns = self.curve(RETURN)
        self.has_failed = self.summary.status == "failed"

    @cached_property
    def _updates(self) -> dict[str, np.ndarray]:
        return self._read(UPDATES)

    def _read(self, name: str) -> dict[str, np.ndarray]:
        return read_table(self.run.path / name, is_complete=self.summary.status == "finished")

    def metrics(self) -> list[str]:
        return [*EPISODE_METRICS, *(name for name in self._updates if "/" in name)]

    def curve(self, metric: str) -> Curve:
        table = self._episodes if metric in EPISODE_METRICS else self._updates
        values = table.get(EPISODE_METRICS.get(metric, metric))
        if values is None:
            return Curve(*np.empty((3, 0)))
        logged = np.isfinite(values)
        return Curve(table["episode"][logged], table["steps"][logged], values[logged])

    def reach(self, axis: str) -> float:
        points = getattr(self.returns, axis)
        return float(points[-1]) if len(points) else 0.0

    @property
    def stopped_at_goal(self) -> bool:
        goal, summary = self.run.settings.stop_at, self.summary
        reached = goal is not None and (summary.final_return or 0.0) >= goal
        return summary.status == "finished" and summary.episodes >= RECENT_EPISODES and reached

    def steps_to_solve(self, axis: str, budget: float) -> float:
        """When the mean of 100 returns first reached the mark. Infinite if not within the budget."""
        curve, mark = self.returns, self.run.settings.env.solved_at
        if mark is None:
            return math.inf
        eligible = (curve.episodes >= RECENT_EPISODES) & (getattr(curve, axis) <= budget)
        solved = curve.steps[eligible & (curve.smoothed >= mark)]
        return float(solved[0]) if len(solved) else math.inf

    def area(self, axis: str, budget: float, after_the_end: float) -> float:
        """The area under the raw return curve up to the budget, divided by the budget."""
        edges = np.concatenate([[0], getattr(self.returns, axis)]).clip(max=budget)
        inside = float(np.diff(edges) @ self.returns.values)
        return (inside + (budget - edges[-1]) * after_the_end) / budget
