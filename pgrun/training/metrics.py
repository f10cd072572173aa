"""What is logged of each episode and update, held until the next flush."""

from collections.abc import Iterator

import numpy as np

from pgrun.estimator.baselines.base import Metrics
from pgrun.estimator.estimator import Estimate
from pgrun.estimator.gradient import SurrogateTerms
from pgrun.kernels.each import Layout, PerEpisode, PerRun, PerStep, each_run
from pgrun.messages import UsageError
from pgrun.rollout.batch import Batch
from pgrun.store.logs import LogRows
from pgrun.training.counters import Counters

# An update's row has these columns, and then one for each tag.
EPISODES, STEPS, UPDATES, SCORE, _FIRST_TAG = range(5)
_MEASURED = ("loss", "entropy", "baseline_fit", "gradient_norm", "lr")
LOSS, ENTROPY, BASELINE_FIT, GRADIENT_NORM, LR = range(_FIRST_TAG, _FIRST_TAG + len(_MEASURED))
# Updates of all runs together, and of one, whose text then stays in cache while it is written.
_CAPACITY, _OF_A_RUN = 2**18, 2**13


@each_run
def _measure(
    terms: SurrogateTerms,
    returns: PerStep,
    baseline: PerStep,
    gradient_norm: PerRun[float],
    rate: PerRun[float],
    counters: PerRun,
    filled: PerRun,
    table: PerRun,
) -> None:
    objective, entropy, squared_return, squared_error = 0.0, 0.0, 0.0, 0.0
    for t in range(len(returns)):
        objective += np.float64(terms.weights[t]) * terms.log_probs[t]
        entropy += terms.entropy[t]
        squared_return += np.float64(returns[t]) ** 2
        squared_error += np.float64(returns[t] - baseline[t]) ** 2
    row = table[filled[0]]
    filled[0] += 1
    row[LOSS] = -(objective + terms.entropy_bonus * entropy) / terms.num_episodes
    row[ENTROPY] = entropy / len(returns)
    row[BASELINE_FIT] = 1 - squared_error / squared_return if squared_return else 0.0
    row[GRADIENT_NORM], row[LR], row[SCORE] = gradient_norm, rate, counters.score
    row[EPISODES], row[STEPS], row[UPDATES] = counters.episodes, counters.steps, counters.updates


@each_run
def _set(column: int, value: PerRun[float], filled: PerRun, table: PerRun) -> None:
    table[filled[0] - 1, column] = value


@each_run
def _append(
    returns: PerEpisode, lengths: PerEpisode, info: PerEpisode, filled: PerRun, table: PerRun
) -> None:
    for episode in range(len(returns)):
        row = table[filled[0]]
        filled[0] += 1
        row[0], row[1] = returns[episode], lengths[episode]
        for key in range(info.shape[1]):
            row[2 + key] = info[episode, key]


class _Rows:
    """A table for each run, of which so many rows are filled."""

    def __init__(self, runs: int, columns: int) -> None:
        self.filled, self.table = np.zeros((runs, 1), np.int64), np.empty((runs, 0, columns))
        self._filled = self.filled[:, 0]

    @property
    def most(self) -> int:
        return int(max(self._filled.tolist()))

    def make_room(self, rows: int, columns: int = 0) -> None:
        most, (runs, room, width) = self.most, self.table.shape
        if most + rows > room or columns:
            larger = np.empty((runs, max(room, 2 * (most + rows)), width + columns))
            larger[:, :most, :width] = self.table[:, :most]
            self.table = larger


class MetricsBuffer:
    def __init__(self, counters: Counters, info_keys: int) -> None:
        self._counters, runs = counters.table, len(counters.table)
        self._tags = [f"train/{name}" for name in _MEASURED]
        self._updates = _Rows(runs, _FIRST_TAG + len(self._tags))
        self._episodes = _Rows(runs, 2 + info_keys)
        self._of_baseline: list[str] | None = None
        self._layout = Layout.no_steps(runs)

    @property
    def is_full(self) -> bool:
        return self._updates.most >= min(max(_CAPACITY // len(self._counters), 64), _OF_A_RUN)

    @property
    def updates(self) -> int:
        """The most that it holds of any run."""
        return self._updates.most

    def make_room(self, updates: int, episodes: int) -> None:
        self._updates.make_room(updates)
        self._episodes.make_room(episodes)

    def add(
        self,
        batch: Batch,
        estimate: Estimate,
        terms: SurrogateTerms,
        gradient_norms: np.ndarray,
        rates: np.ndarray,
        of_baseline: Metrics,
    ) -> None:
        if self._of_baseline is None:
            self._of_baseline = [*of_baseline]
        if of_baseline.keys() != {*self._of_baseline}:
            raise UsageError("A baseline's fit must return the same metric names every time.")
        self.make_room(1, max(batch.counts.tolist()))
        self._layout, updates, episodes = batch.layout, self._updates, self._episodes
        _measure(
            self._layout, terms, estimate.monte_carlo, estimate.baseline, gradient_norms, rates,
            self._counters, updates.filled, updates.table,
        )  # fmt: skip
        played = batch.episode_returns, batch.lengths, batch.info
        _append(self._layout, *played, episodes.filled, episodes.table)
        for name, values in of_baseline.items():
            self.set_latest(f"baseline/{name}", values)

    def add_loss(self, extra: float) -> None:
        """A user's term, which only a run that trains alone can have."""
        self._updates.table[0, self._updates.most - 1, LOSS] += extra
        self.set_latest("train/extra_loss", np.array([extra]))

    def set_latest(self, tag: str, values: np.ndarray) -> None:
        """A metric of the update that was added last. Set it at every update."""
        if tag not in self._tags:
            self._tags.append(tag)
            self._updates.make_room(0, columns=1)
        column, updates = _FIRST_TAG + self._tags.index(tag), self._updates
        _set(self._layout, column, values.astype(float, copy=False), updates.filled, updates.table)

    def drain(self, last_updates: np.ndarray) -> Iterator[tuple[int, LogRows]]:
        """Each run's rows as far as its entry of `last_updates`, which leaves out a batch that failed."""
        tags = [*self._tags]
        for place, tag in enumerate(
            tags
        ):  # a baseline's metric keeps its name, unless that is taken
            if (name := tag.removeprefix("baseline/")) != tag:
                tags[place] = (
                    f"train/baseline_{name}" if f"train/{name}" in tags else f"train/{name}"
                )
        for run in np.flatnonzero(self._updates.filled).tolist():
            updates = self._updates.table[run, : self._updates.filled[run, 0]]
            episodes = self._episodes.table[run, : self._episodes.filled[run, 0]]
            self._updates.filled[run] = self._episodes.filled[run] = 0
            if count := np.count_nonzero(updates[:, UPDATES] <= last_updates[run]):
                unlogged = int(updates[-1, EPISODES] - updates[count - 1, EPISODES])
                updates, episodes = (
                    updates[:count].copy(),
                    episodes[: len(episodes) - unlogged].copy(),
                )
                yield run, LogRows(
                    episodes[:, 0], episodes[:, 1].astype(np.int64), episodes[:, 2:],
                    updates[:, :SCORE].astype(np.int64), updates[:, SCORE], tags, updates[:, _FIRST_TAG:],
                )  # fmt: skip
