"""An action space reduced to what a policy needs: discrete parts and continuous dimensions.

A flat action lists its discrete parts first. A network's outputs are the logits of each of those,
then the means of the continuous dimensions, then their log standard deviations.
"""

import dataclasses
from functools import cached_property

import numpy as np

from pgrun.errors import UsageError

# The environment gets clip(centre + scale * draw, low, high), rounded if `whole`. Discrete parts too.
MAPPING = np.dtype(
    [*((name, "f8") for name in ("centre", "scale", "low", "high")), ("whole", "?")], align=True
)


@dataclasses.dataclass(frozen=True, eq=False)
class Actions:
    options: np.ndarray  # how many options each discrete part has
    mapping: np.ndarray  # [size] of MAPPING

    @cached_property
    def size(self) -> int:
        return len(self.mapping)

    @cached_property
    def logits(self) -> int:
        return int(self.options.sum())

    @cached_property
    def continuous(self) -> int:
        """How many dimensions."""
        return self.size - len(self.options)

    @cached_property
    def outputs(self) -> int:
        """Those that depend on the observation: the logits and the means."""
        return self.logits + self.continuous

    @cached_property
    def first_logits(self) -> np.ndarray:
        """Where each discrete part starts among the logits."""
        return self.options.cumsum() - self.options

    def check_mask(self, mask: np.ndarray) -> None:
        """Of one step, or of many."""
        if mask.shape[-1] != self.logits:
            raise UsageError(
                f"The action mask has {len(mask)} flags, but the action space has {self.logits} options."
            )
        if 0 in np.logical_or.reduceat(mask, self.first_logits, -1).tobytes():
            raise UsageError("The action mask allows no action, in an episode that has not ended.")
