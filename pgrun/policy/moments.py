"""Running mean and spread for each run, used to standardise observations and the critic's targets."""

import torch
from torch import Tensor

from pgrun.segments import Segments
from pgrun.state import State

# Standardised observations are clipped to this many deviations.
CLIP = 10.0


def standardise(values: Tensor, shift: Tensor, scale: Tensor) -> Tensor:
    return ((values - shift) * scale).clamp(-CLIP, CLIP)


class RunningMoments:
    """`shift` and `scale` are [runs, size], and change only in `update`."""

    def __init__(self, runs: int, size: int, device: torch.device) -> None:
        # Count, mean and variance.
        self.moments = torch.zeros(runs, 3, size, dtype=torch.float64, device=device)
        self._refresh()

    def update(self, values: Tensor, runs: Segments) -> None:
        """Merge in [steps, size] more values (Chan, Golub and LeVeque's pairwise formula)."""
        count, mean, variance = self.moments.unbind(1)
        new_mean = runs.mean(values)
        deviations = values - runs.spread(new_mean.float())
        added = torch.as_tensor(runs.lengths, device=values.device)[:, None]
        count += added
        share, gap = added / count.clamp(min=1), new_mean - mean
        variance.add_(share * gap * gap).mul_(1 - share)
        variance.add_(share * runs.mean(deviations * deviations))
        mean.add_(share * gap)
        self._refresh()

    def _refresh(self) -> None:
        _, mean, variance = self.moments.unbind(1)
        deviation = variance.sqrt()
        # A constant, or one that varies only by rounding, is shifted but not blown up.
        varies = deviation > 1e-7 * mean.abs() + 1e-30
        self.shift, self.scale = mean.float(), torch.where(varies, 1 / deviation, 1).float()

    def state(self) -> State:
        return {"moments": self.moments}

    def load_state(self, state: State) -> None:
        self.moments.copy_(state["moments"])
        self._refresh()
