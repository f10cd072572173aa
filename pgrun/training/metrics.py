"""Each update's metrics, kept in memory until they are written. docs/metrics.md defines them."""

from collections.abc import Iterator

import numpy as np

from pgrun.errors import UsageError
from pgrun.estimator.baselines.base import Metrics
from pgrun.estimator.estimator import Estimate
from pgrun.estimator.gradient import SurrogateTerms
from pgrun.kernels.each import PerRun, PerStep, each_run
from pgrun.rollout.batch import Batch
from pgrun.store.logs import LogRows
from pgrun.training.counters import Counters

_MEASURED = ("loss", "entropy", "baseline_fit", "gradient_norm", "lr")
_TOTALS = ("episodes", "steps", "updates")
_ROW = np.dtype(
    [*((name, "i8") for name in (*_TOTALS, "batch_size")), *((name, "f8") for name in _MEASURED)]
)
_CAPACITY = 2**18  # updates of all runs together


@each_run
def _measure(
    terms: SurrogateTerms,
    returns: PerStep,
    baseline: PerStep,
    gradient_norm: PerRun[float],
    rate: PerRun[float],
    counters: PerRun,
    row: PerRun,
) -> None:
    objective, entropy, squared_return, squared_error = 0.0, 0.0, 0.0, 0.0
    for t in range(len(returns)):
        objective += np.float64(terms.weights[t]) * terms.log_probs[t]
        entropy += terms.entropy[t]
        squared_return += np.float64(returns[t]) ** 2
        squared_error += np.float64(returns[t] - baseline[t]) ** 2
    row.loss = -(objective + terms.entropy_bonus * entropy) / terms.num_episodes
    row.entropy = entropy / len(returns)
    row.baseline_fit = (squared_return - squared_error) / max(squared_return, 1e-300)
    row.gradient_norm, row.lr, row.batch_size = gradient_norm, rate, int(terms.num_episodes)
    row.episodes, row.steps, row.updates = counters.episodes, counters.steps, counters.updates


class MetricsBuffer:
    def __init__(self, counters: Counters) -> None:
        self._counters, runs = counters.table, len(counters.table)
        self._rows = np.zeros((max(_CAPACITY // runs, 64), runs), _ROW)
        self._others: dict[str, np.ndarray] = {}  # the metrics that only some settings have
        self._returns: list[np.ndarray] = []
        self._lengths: list[np.ndarray] = []
        self._info: list[np.ndarray] = []

    @property
    def is_full(self) -> bool:
        return len(self._returns) == len(self._rows)

    def add(
        self,
        batch: Batch,
        estimate: Estimate,
        terms: SurrogateTerms,
        gradient_norms: np.ndarray,
        rates: np.ndarray,
        others: Metrics,
    ) -> None:
        """`others` is by full tag."""
        update = len(self._returns)
        _measure(
            batch.layout, terms, estimate.monte_carlo, estimate.baseline, gradient_norms, rates,
            self._counters, self._rows[update],
        )  # fmt: skip
        if others.keys() != self._others.keys():
            if self._others or update:
                raise UsageError("A baseline's fit must return the same metric names every time.")
            self._others = {tag: np.empty(self._rows.shape) for tag in others}
        self._returns.append(batch.episode_returns)
        self._lengths.append(batch.lengths)
        self._info.append(batch.info)
        for tag, values in others.items():
            self.set_latest(tag, values)
        if "train/extra_loss" in others:
            self._rows["loss"][update] += others["train/extra_loss"]

    def set_latest(self, tag: str, values: np.ndarray) -> None:
        self._others[tag][len(self._returns) - 1] = values

    def drain(self, last_updates: np.ndarray) -> Iterator[tuple[int, LogRows]]:
        """Each run's rows as far as its entry of `last_updates`, which leaves out a batch that failed."""
        if not (count := len(self._returns)):
            return
        rows = self._rows[:count].copy()
        returns, lengths, info = map(np.concatenate, (self._returns, self._lengths, self._info))
        self._rows[:count], self._returns, self._lengths, self._info = 0, [], [], []

        is_logged = (rows["batch_size"] > 0) & (rows["updates"] <= last_updates)
        runs = np.arange(rows.shape[1])
        owners = np.where(is_logged, runs, -1).ravel().repeat(rows["batch_size"].ravel())
        order = np.argsort(owners, kind="stable")
        bounds = np.searchsorted(owners[order], np.arange(len(runs) + 1))
        columns = {f"train/{name}": rows[name] for name in _MEASURED}
        columns |= {tag: values[:count] for tag, values in self._others.items()}
        table = np.stack(list(columns.values()), axis=2)
        totals = np.stack([rows[name] for name in _TOTALS], axis=2)
        for run in np.flatnonzero(is_logged.any(0)).tolist():
            episodes, updates = order[bounds[run] : bounds[run + 1]], is_logged[:, run]
            yield run, LogRows(
                returns[episodes], lengths[episodes], info[episodes],
                totals[updates, run], [*columns], table[updates, run],
            )  # fmt: skip
