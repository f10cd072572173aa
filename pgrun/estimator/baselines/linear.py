"""Ridge regression on features of the observation and the time (after Duan et al., 2016)."""

import numpy as np

from pgrun.estimator.baselines.base import Baseline, Context, Metrics
from pgrun.kernels.each import PerRun, PerStep, each_run
from pgrun.rollout.batch import Batch
from pgrun.state import State

# An earlier batch's weight in the fit, for each batch that has followed it.
DECAY = 0.8
# Relative to each feature's own mean square, so the fit does not depend on the features' units.
RIDGE = 1e-4


@each_run
def linear_value(seen: PerStep, t: PerStep, theta: PerRun, features: PerStep, out: PerStep) -> None:
    """b = θ·φ, with φ = (s, s², τ, τ², τ³, 1) and τ = t / 100. It keeps each φ in `features`."""
    for step, s in enumerate(seen):
        phi, size, tau, total = features[step], len(s), t[step] / 100, 0.0
        for i in range(size):
            phi[i], phi[size + i] = s[i], s[i] * s[i]
        for i, power in enumerate((tau, tau**2, tau**3, 1.0)):
            phi[2 * size + i] = power
        for i in range(len(theta)):
            total += theta[i] * phi[i]
        out[step] = total


class Linear(Baseline):
    """θ = (ΦᵀΦ + ridge)⁻¹ ΦᵀG over earlier batches, and 0 at first."""

    def __init__(self, context: Context) -> None:
        super().__init__(context)
        runs, features = len(context.runs), 2 * context.policy.observation_size + 4
        self._products = np.zeros((runs, features, features + 1))  # Φᵀ[Φ G]
        self._theta = np.zeros((runs, features))

    def predict(self, batch: Batch, returns: np.ndarray) -> np.ndarray:
        self._table = np.empty((len(returns), self._products.shape[2]))  # [Φ G], for `fit`
        return linear_value(batch.layout, batch.observations, batch.t, self._theta, self._table)

    def fit(self, batch: Batch, returns: np.ndarray) -> Metrics:
        self._table[:, -1], steps = returns, batch.layout.steps
        self._products *= DECAY
        for run, stop in enumerate(steps.cumsum().tolist()):
            own = self._table[stop - steps[run] : stop]
            self._products[run] += (own.T @ own)[:-1]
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
