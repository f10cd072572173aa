"""The critic under `update=per_step`, which takes a step at each t, as in the textbook."""

import numpy as np

from pgrun.estimator.baselines.value import Evaluated, Value, in_reward_units
from pgrun.kernels.each import Layout
from pgrun.rollout.batch import Batch
from pgrun.state import State
from pgrun.updates.per_step import step_through


class PerStepValue(Value):
    """Its steps do not depend on the policy's, so `predict` takes them all first."""

    _before_batch: State | None = None

    def predict(self, batch: Batch, returns: np.ndarray) -> np.ndarray:
        """V at each t, as it stands after the steps for earlier t."""
        self._before_batch = {name: value.copy() for name, value in self.state().items()}
        shift, scale = self._targets.shift.copy(), self._targets.scale.copy()
        objective = self._objective(self.evaluate(batch), returns, is_mean=False)
        repeats = self._critic.gradient_steps
        steps = np.arange(len(returns)).repeat(repeats)
        objective = objective.select(steps, Layout(batch.lengths * repeats, batch.counts))
        outputs = step_through(objective, self._optimiser, self._rates)[::repeats]
        return in_reward_units(batch.layout, np.ascontiguousarray(outputs), shift, scale)

    def _learn(self, before: Evaluated, returns: np.ndarray) -> None:
        """`predict` has taken the steps already, and now they count."""
        self._before_batch = None

    def state(self) -> State:
        """Steps through a batch count only once `fit` has accepted that batch."""
        return self._before_batch or super().state()
