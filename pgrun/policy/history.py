"""Some steps of a batch, for a network whose output at a step depends on all the steps before it."""

import numpy as np

from pgrun.kernels.each import Layout
from pgrun.policy.network import Network, Wrapped


class AfterHistory(Wrapped):
    """Its outputs and slopes are those of `steps` alone. Its inputs are the rows in `history`:
    each of those steps' episodes, from its start.
    """

    def __init__(self, network: Network, layout: Layout, steps: np.ndarray) -> None:
        super().__init__(network)
        firsts, lengths = layout.first_steps, np.zeros_like(layout.lengths)
        episodes = np.searchsorted(firsts, steps, "right") - 1
        np.maximum.at(lengths, episodes, steps - firsts[episodes] + 1)
        self._layout = Layout.of_episodes(lengths)
        self.history = self._layout.rows_from(firsts[lengths > 0])
        self._chosen = np.searchsorted(self.history, steps)

    def forward(self, inputs: np.ndarray, layout: Layout) -> np.ndarray:
        return self.inner.forward(inputs, self._layout)[self._chosen]

    def vjp(self, inputs: np.ndarray, layout: Layout, slopes: np.ndarray) -> np.ndarray:
        everywhere = np.zeros((len(inputs), slopes.shape[1]), np.float32)
        everywhere[self._chosen] = slopes
        return self.inner.vjp(inputs, self._layout, everywhere)

    def jvp(self, inputs: np.ndarray, layout: Layout, direction: np.ndarray) -> np.ndarray:
        return self.inner.jvp(inputs, self._layout, direction)[self._chosen]
