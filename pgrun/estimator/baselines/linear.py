"""Ridge regression on features of the observation and the time (after Duan et al., 2016).

b = θ·φ, with θ = (ΦᵀΦ + ridge)⁻¹ ΦᵀG over earlier batches, and 0 at first.
"""

import numpy as np

from pgrun.estimator.baselines.base import Baseline, Context, Metrics
from pgrun.kernels.each import PerRun, PerStep, each_run
from pgrun.kernels.link import inlined
from pgrun.kernels.matmul import dot_rows
from pgrun.kernels.simd import LANES, Matrix
from pgrun.rollout.batch import Batch
from pgrun.state import State

# An earlier batch's weight in the fit, for each batch that has followed it.
DECAY = 0.8
# Relative to each feature's own mean square, so the fit does not depend on the features' units.
RIDGE = 1e-4
# Steps whose products are summed in float32, before they join the rest in float64.
_BLOCK = 256


@inlined
def _features(observation: np.ndarray, t: int, phi: np.ndarray) -> None:
    """φ = (s, s², τ, τ², τ³, 1), with τ = t / 100."""
    size, tau = len(observation), t / 100
    for i in range(size):
        phi[i], phi[size + i] = observation[i], observation[i] * observation[i]
    phi[2 * size], phi[2 * size + 1], phi[2 * size + 2] = tau, tau * tau, tau * tau * tau
    phi[2 * size + 3] = 1


@each_run
def linear_value(
    observations: PerStep, t: PerStep, theta: PerRun[np.ndarray], phi: np.ndarray, out: PerStep
) -> None:
    for step in range(len(t)):
        _features(observations[step], t[step], phi)
        total = 0.0
        for i in range(len(theta)):
            total += theta[i] * phi[i]
        out[step] = total


@each_run
def add_batch(
    observations: PerStep,
    t: PerStep,
    returns: PerStep,
    table: np.ndarray,
    products: PerRun[np.ndarray],
) -> None:
    """products ← 0.8 products + Φᵀ[Φ G]. `table` is room for a block of [Φ G]ᵀ."""
    rows = Matrix(table.reshape(-1), 0, _BLOCK, 1)
    for start in range(0, len(t), _BLOCK):
        steps = min(_BLOCK, len(t) - start)
        for step in range(steps):
            _features(observations[start + step], t[start + step], table[:, step])
            table[-1, step] = returns[start + step]
        padded = steps + -steps % LANES
        for i in range(len(table)):
            for step in range(steps, padded):
                table[i, step] = 0
        for i in range(len(products)):
            for j in range(len(table)):
                products[i, j] *= DECAY if start == 0 else 1
                products[i, j] += dot_rows(rows, i, rows, j, padded)


class Linear(Baseline):
    def __init__(self, context: Context) -> None:
        super().__init__(context)
        runs, features = len(context.runs), 2 * context.observation_size + 4
        self._products = np.zeros((runs, features, features + 1))
        self._theta = np.zeros((runs, features))
        self._table = np.zeros((features + 1, _BLOCK), np.float32)

    def predict(self, batch: Batch, returns: np.ndarray) -> np.ndarray:
        phi = np.empty(self._theta.shape[1], np.float32)
        return linear_value(batch.layout, batch.observations, batch.t, self._theta, phi)

    def fit(self, batch: Batch, returns: np.ndarray) -> Metrics:
        add_batch(batch.layout, batch.observations, batch.t, returns, self._table, self._products)
        self._solve()
        return {}

    def _solve(self) -> None:
        # A failed run's NaNs must not make the solver refuse the rest.
        products = np.where(np.isfinite(self._products), self._products, 0)
        gram, diagonal = products[:, :, :-1], np.arange(products.shape[1])
        gram[:, diagonal, diagonal] = gram[:, diagonal, diagonal] * (1 + RIDGE) + 1e-30
        self._theta[:] = np.linalg.solve(gram, products[:, :, -1:])[:, :, 0]

    def state(self) -> State:
        return {"products": self._products}

    def load_state(self, state: State) -> None:
        self._products[:] = state["products"]
        self._solve()
