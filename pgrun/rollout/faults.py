"""Find the runs whose batch or gradient is not finite, and say why."""

import math

import numpy as np

from pgrun.kernels.link import kernel
from pgrun.rollout.batch import Batch


def _is_finite(array: np.ndarray) -> bool:
    values, finite = array.reshape(-1), True
    for index in range(len(values)):
        finite &= abs(values[index]) < math.inf
    return finite


@kernel
def _are_finite(
    observations: np.ndarray, finals: np.ndarray, outputs: np.ndarray, returns: np.ndarray, norms: np.ndarray
) -> bool:  # fmt: skip
    seen = _is_finite(observations) and _is_finite(finals)
    return seen and _is_finite(outputs) and _is_finite(returns) and _is_finite(norms)


def _all_finite(batch: Batch, norms: np.ndarray) -> bool:
    seen = batch.observations, batch.final_observations
    return _are_finite(*seen, batch.outputs, batch.episode_returns, norms)


def find_faults(batch: Batch, gradient_norms: np.ndarray, earlier: np.ndarray) -> dict[int, str]:
    """Each broken run's row and message. `earlier` is each run's count of earlier episodes."""
    if batch.observations.dtype != np.float32:  # whole numbers are finite
        batch = batch._replace(observations=np.empty((len(batch.rewards), 0), np.float32))
    if _all_finite(batch, gradient_norms):
        return {}
    runs, faults = batch.layout.runs, {}
    for run in np.flatnonzero(batch.counts).tolist():
        own = batch.select(np.flatnonzero(runs == run), batch.counts[run, None])
        if not _all_finite(own, gradient_norms[run : run + 1]):
            faults[run] = _diagnose(own, gradient_norms[run], earlier[run])
    return faults


def _diagnose(batch: Batch, gradient_norm: float, earlier: int) -> str:
    advice = " Training diverged: try a smaller lr, normalize_observations=true or clip_grad_norm."
    for episode, first in enumerate(batch.layout.first_steps):
        steps = slice(first, first + batch.lengths[episode])
        suspects = (
            ("an observation", batch.observations[steps], ""),
            ("a reward", batch.rewards[steps], ""),
            ("the policy's output", batch.outputs[steps], advice),
            ("an action", batch.actions[steps], advice),
            ("the return", batch.episode_returns[episode, None], ""),
            ("the final observation", batch.final_observations[episode], ""),
        )
        for name, values, hint in suspects:
            if (bad := values[~np.isfinite(values)]).size:
                return f"In episode {earlier + episode + 1}, {name} was {bad[0]}.{hint}"
    return (
        f"After episode {earlier + len(batch.lengths)}, the gradient was {gradient_norm}.{advice}"
    )
