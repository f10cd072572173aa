"""Ridge regression on features of the observation and the time (after Duan et al., 2016)."""

import numpy as np
import torch
from torch import Tensor

from pgrun.estimator.baselines.base import Baseline, Context, Metrics
from pgrun.rollout.batch import Batch
from pgrun.state import State

# An earlier batch's weight in the fit, for each batch that has followed it.
DECAY = 0.8
# Relative to each feature's own mean square, so the fit does not depend on the features' units.
RIDGE = 1e-4


class Linear(Baseline):
    """b = θ·φ, with φ = (s, s², τ, τ², τ³, 1) and τ = t / 100.

    θ = (ΦᵀΦ + ridge)⁻¹ ΦᵀG over earlier batches, and 0 at first.
    """

    def __init__(self, context: Context) -> None:
        super().__init__(context)
        runs, features = len(context.runs), 2 * context.observation_size + 4
        # ΦᵀΦ, with ΦᵀG as one more column.
        self._products = np.zeros((runs, features, features + 1))
        self._theta = np.zeros((runs, features), np.float32)
        self._latest: tuple[Batch, Tensor] | None = None

    def _table(self, episodes: Batch, returns: Tensor) -> Tensor:
        """[features + 1, steps]: φ, then G."""
        if not (self._latest and self._latest[0] is episodes):
            seen, time = episodes.observations.T, episodes.t / 100
            table = returns.new_empty(self._products.shape[2], len(returns))
            size = len(seen)
            table[:size] = seen
            torch.mul(table[:size], table[:size], out=table[size : 2 * size])
            torch.stack([time, time * time, time * time * time], out=table[-5:-2])
            table[-2], table[-1] = 1, returns
            self._latest = episodes, table
        return self._latest[1]

    def predict(self, episodes: Batch, returns: Tensor) -> Tensor:
        theta = torch.as_tensor(self._theta, device=episodes.device)
        return episodes.by_run.weighted_rows(self._table(episodes, returns)[:-1], theta)

    def fit(self, episodes: Batch, returns: Tensor) -> Metrics:
        products = episodes.by_run.gram(self._table(episodes, returns))
        self._products = DECAY * self._products + products[:, :-1].cpu().numpy()
        self._solve()
        return {}

    def _solve(self) -> None:
        # A failed run's NaNs must not make the solver refuse the rest.
        products = np.where(np.isfinite(self._products), self._products, 0)
        gram, diagonal = products[:, :, :-1], np.arange(products.shape[1])
        gram[:, diagonal, diagonal] = gram[:, diagonal, diagonal] * (1 + RIDGE) + 1e-30
        self._theta = np.linalg.solve(gram, products[:, :, -1:])[:, :, 0].astype(np.float32)

    def state(self) -> State:
        return {"products": torch.from_numpy(self._products)}

    def load_state(self, state: State) -> None:
        self._products = state["products"].numpy().copy()
        self._solve()
