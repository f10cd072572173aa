"""A moving average of earlier batches' returns, one for each time step."""

import torch
from torch import Tensor
from torch.nn.functional import pad

from pgrun.estimator.baselines.base import Baseline, Context, Metrics, sum_at_each_time
from pgrun.rollout.batch import Batch
from pgrun.state import State

DECAY = 0.9


class Running(Baseline):
    """b[t] = S[t] / C[t], or 0 where no episode has yet reached t.

    A batch that reaches t makes S[t] ← 0.9 S[t] + Σ_i G[i,t], and likewise C[t] with 1 for G.
    """

    def __init__(self, context: Context) -> None:
        super().__init__(context)
        # S and C. The table grows with the longest episode seen, not with the time limit.
        self._table = torch.zeros(
            len(context.runs), 2, 1, dtype=torch.float64, device=context.device
        )

    def _widen(self, episodes: Batch) -> int:
        if (shortfall := episodes.by_episode.longest - self._table.shape[2]) > 0:
            self._table = pad(self._table, (0, shortfall))
        return self._table.shape[2]

    def predict(self, episodes: Batch, returns: Tensor) -> Tensor:
        places = episodes.run_and_time(self._widen(episodes))
        return (self._table[:, 0] / self._table[:, 1].clamp(min=1)).float().take(places)

    def fit(self, episodes: Batch, returns: Tensor) -> Metrics:
        width = self._widen(episodes)
        sums = [sum_at_each_time(episodes, v, width) for v in (returns, torch.ones_like(returns))]
        updated = self._table * DECAY + torch.stack(sums, dim=1)
        self._table = updated.where(sums[1][:, None] > 0, self._table)
        return {}

    def state(self) -> State:
        return {"table": self._table}

    def load_state(self, state: State) -> None:
        self._table = state["table"].to(self.context.device, copy=True)
