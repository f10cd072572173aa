"""Find the runs whose batch or gradient is not finite, and say why."""

import math

import numpy as np

from pgrun.rollout.batch import Batch


def find_faults(batch: Batch, gradient_norms: np.ndarray, earlier: np.ndarray) -> dict[int, str]:
    """Each broken run's row and message. `earlier` is each run's count of earlier episodes."""
    played = batch.episodes_by_run.lengths > 0
    on_host = (gradient_norms[played], batch.episode_returns, batch.final_observations.ravel())
    seen = batch.observations.numpy() if batch.observations.is_cpu else batch.observations
    if math.isfinite(np.add.reduce(np.concatenate(on_host)) + float(seen.sum())):
        return {}
    faults = {
        run: _diagnose(batch, run, gradient_norms[run], earlier[run])
        for run in np.flatnonzero(played).tolist()
    }
    return {run: message for run, message in faults.items() if message}


def _diagnose(batch: Batch, run: int, gradient_norm: float, earlier: int) -> str | None:
    first, stop = batch.episodes_by_run.bounds[run : run + 2]
    advice = " Training diverged: try a smaller lr, normalize_observations=true or clip_grad_norm."
    for episode in range(first, stop):
        steps = slice(*batch.by_episode.bounds[episode : episode + 2])
        suspects = (
            ("an observation", batch.observations[steps].cpu().numpy(), ""),
            ("a reward", batch.rewards[steps].cpu().numpy(), ""),
            ("the policy's output", batch.outputs[steps].cpu().numpy(), advice),
            ("an action", batch.actions[steps].cpu().numpy(), advice),
            ("the final observation", batch.final_observations[episode], ""),
        )
        for name, values, hint in suspects:
            if (bad := values[~np.isfinite(values)]).size:
                return f"In episode {earlier + episode - first + 1}, {name} was {bad[0]}.{hint}"
    if not math.isfinite(gradient_norm):
        return f"After episode {earlier + stop - first}, the gradient was {gradient_norm}.{advice}"
    return None
