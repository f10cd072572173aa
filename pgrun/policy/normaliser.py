"""Running mean and spread for each run, used to standardise observations and the critic's targets."""

import numpy as np
import torch
from torch import Tensor

from pgrun.kernels.segments import Segments
from pgrun.state import State

# Standardised observations are clipped to this many deviations.
CLIP = 10.0


def standardise(values: Tensor, shift: Tensor, scale: Tensor) -> Tensor:
    return ((values - shift) * scale).clamp(-CLIP, CLIP)


class RunningMoments:
    """`shift` and `scale` are [runs, size], and change only in `update`."""

    def __init__(self, runs: int, size: int, device: torch.device) -> None:
        # Count, mean and variance. They are few, so they stay on the host.
        self.moments = torch.zeros(runs, 3, size, dtype=torch.float64)
        self._columns, self._device = tuple(self.moments.numpy().swapaxes(0, 1)), device
        self._refresh()

    def update(self, values: Tensor, runs: Segments) -> None:
        """Merge in [steps, size] more values (Chan, Golub and LeVeque's pairwise formula)."""
        (count, mean, variance), new = self._columns, runs.mean_and_variance(values).cpu().numpy()
        added = runs.lengths[:, None]
        count += added
        share, gap = added / np.maximum(count, 1), new[0] - mean
        variance[:] = (1 - share) * (variance + share * gap * gap) + share * new[1]
        mean += share * gap
        self._refresh()

    def _refresh(self) -> None:
        _, mean, variance = self._columns
        deviation = np.sqrt(variance)
        # A constant, or one that varies only by rounding, is shifted but not blown up.
        scale = 1 / np.where(deviation > 1e-7 * abs(mean) + 1e-30, deviation, 1)
        self.shift, self.scale = torch.as_tensor(
            np.array([mean, scale], np.float32), device=self._device
        )

    def state(self) -> State:
        return {"moments": self.moments}

    def load_state(self, state: State) -> None:
        self.moments.copy_(state["moments"])
        self._refresh()
