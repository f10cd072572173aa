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
from pgrun.updates.objective import Objective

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
        # The metrics that only some settings have: the baseline's, by name, and the rest, by tag.
        self._of_baseline: dict[str, np.ndarray] = {}
        self._others: dict[str, np.ndarray] = {}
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
        objective: Objective,
        gradient_norms: np.ndarray,
        rates: np.ndarray,
        of_baseline: Metrics,
    ) -> None:
        update = len(self._returns)
        _measure(
            batch.layout, objective.terms, estimate.monte_carlo, estimate.baseline, gradient_norms, rates,
            self._counters, self._rows[update],
        )  # fmt: skip
        if of_baseline.keys() != self._of_baseline.keys():
            if self._of_baseline or update:
                raise UsageError("A baseline's fit must return the same metric names every time.")
            self._of_baseline = {name: np.empty(self._rows.shape) for name in of_baseline}
        self._returns.append(batch.episode_returns)
        self._lengths.append(batch.lengths)
        self._info.append(batch.info)
        for name, values in of_baseline.items():
            self._of_baseline[name][update] = values
        if (extra_loss := objective.latest_extra_loss) is not None:
            self._rows["loss"][update] += extra_loss
            self.set_latest("train/extra_loss", extra_loss)

    def set_latest(self, tag: str, values: np.ndarray | float) -> None:
        """A further metric of the update that was added last. Set it at every update."""
        if tag not in self._others:
            self._others[tag] = np.empty(self._rows.shape)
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
        for name, values in self._of_baseline.items():
            is_taken = name in _MEASURED or f"train/{name}" in self._others
            columns[f"train/baseline_{name}" if is_taken else f"train/{name}"] = values[:count]
        columns |= {tag: values[:count] for tag, values in self._others.items()}
        table = np.stack(list(columns.values()), axis=2)
        totals = np.stack([rows[name] for name in _TOTALS], axis=2)
        for run in np.flatnonzero(is_logged.any(0)).tolist():
            episodes, updates = order[bounds[run] : bounds[run + 1]], is_logged[:, run]
            yield run, LogRows(
                returns[episodes], lengths[episodes], info[episodes],
                totals[updates, run], [*columns], table[updates, run],
            )  # fmt: skip
