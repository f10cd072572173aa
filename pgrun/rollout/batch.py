"""A batch of whole episodes from every run of a population: what rollouts make and estimators read."""

import math
import mmap
from typing import Any, NamedTuple

import numpy as np

from pgrun.config.schema import MAX_BATCH_VALUES
from pgrun.envs.catalogue import EnvFacts
from pgrun.kernels.each import Layout, PerEpisode, PerRun, PerStep, take
from pgrun.kernels.link import kernel
from pgrun.kernels.replay import STOP, call, is_recording
from pgrun.messages import UsageError

_LARGE_BYTES = 2**20


class Batch(NamedTuple):
    """Steps lie end to end, ordered by run, then episode, then time."""

    observations: PerStep  # [steps, size]: float32, or for a torch module, small integers
    actions: PerStep  # [steps, action size]: as sampled, before scaling and clipping
    outputs: PerStep  # what the network gave when it acted
    features: PerStep  # its memory after the step, or other values for the critic; often no columns
    allowed: PerStep  # [steps, logits]: the action mask; no columns when masks are off
    rewards: PerStep
    t: PerStep  # the time within the episode, from 0

    lengths: PerEpisode
    episode_returns: PerEpisode  # undiscounted
    terminated: PerEpisode  # false where only a time limit ended the episode
    final_observations: PerEpisode
    info: PerEpisode  # [episodes, keys]: the user's own metrics, NaN where there was none

    counts: PerRun  # N, the number of episodes

    @property
    def layout(self) -> Layout:
        return Layout(self.lengths, self.counts)

    @property
    def longest(self) -> int:
        """Of its episodes, or in a recording, of any that it has room for."""
        return len(self.t) // len(self.lengths) if is_recording() else int(self.lengths.max())

    def select(self, episodes: np.ndarray, counts: np.ndarray) -> "Batch":
        """The given episodes in the given order, as a batch with `counts` for each run."""
        chosen = Layout(self.lengths[episodes], counts)
        rows = chosen.rows_from(self.layout.first_steps[episodes])
        return take(self, rows, episodes)._replace(counts=counts)


def on_own_pages(part: Batch) -> Batch:
    """With large observations in memory that the system gets back at once. malloc would keep it."""
    if (seen := part.observations).nbytes < _LARGE_BYTES:
        return part
    pages = np.frombuffer(mmap.mmap(-1, seen.nbytes, access=mmap.ACCESS_COPY), seen.dtype)
    pages[:] = seen.ravel()
    return part._replace(observations=pages.reshape(seen.shape))


def join(parts: list[Batch], counts: np.ndarray) -> Batch:
    """One after another, as a batch with `counts` for each run.

    It uses up `parts`, so that each one's images are freed as soon as they are copied.
    """
    if len(parts) == 1:
        return parts.pop()._replace(counts=counts)
    seen, *others = map(list, zip(*parts, strict=True))
    parts.clear()
    stop = sum(map(len, seen))
    observations = np.empty(
        (stop, seen[0].shape[1]), np.result_type(*{part.dtype for part in seen})
    )
    while seen:
        start = stop - len(seen[-1])
        observations[start:stop], stop = seen.pop(), start
    return Batch(observations, *map(np.concatenate, others))._replace(counts=counts)


def empty_batch(
    env: EnvFacts, steps: int, episodes: int, features: int = 0, dtype: Any = np.float32
) -> Batch:
    """Room for a rollout to write into."""
    if steps * env.values_per_step > MAX_BATCH_VALUES:
        raise UsageError(
            f"A batch passed {steps // 2:,} steps with episodes still going. "
            "Set a lower env.max_episode_steps."
        )
    actions = env.actions
    return Batch(
        observations=np.empty((steps, env.observation_size), dtype),
        actions=np.empty((steps, actions.size), np.float32),
        outputs=np.empty((steps, actions.outputs + actions.continuous), np.float32),
        features=np.empty((steps, features), np.float32),
        allowed=np.empty((steps, actions.logits * env.has_mask), bool),
        rewards=np.empty(steps, np.float32),
        t=np.empty(steps, np.int32),
        lengths=np.empty(episodes, np.int64),
        episode_returns=np.empty(episodes),
        terminated=np.empty(episodes, bool),
        final_observations=np.empty((episodes, env.observation_size), np.float32),
        info=np.empty((episodes, len(env.info_keys))),
        counts=np.empty(0, np.int64),
    )


def enlarged(env: EnvFacts, batch: Batch, steps: int, episodes: int) -> Batch:
    """With at least this much room, and the same contents."""
    rows, entries = len(batch.rewards), len(batch.lengths)
    if steps <= rows and episodes <= entries:
        return batch
    larger = empty_batch(
        env,
        rows if steps <= rows else max(steps, 2 * rows),
        entries if episodes <= entries else max(episodes, 2 * entries),
        batch.features.shape[1],
        batch.observations.dtype,
    )
    for new, old in zip(larger, batch, strict=True):
        new[: len(old)] = old
    return larger


def _is_finite(array: np.ndarray) -> bool:
    values, finite = array.reshape(-1), True
    for index in range(len(values)):
        finite &= abs(values[index]) < math.inf
    return finite


@kernel
def _check_finite(
    lengths: np.ndarray, observations: np.ndarray, finals: np.ndarray, outputs: np.ndarray,
    returns: np.ndarray, norms: np.ndarray,
) -> int:  # fmt: skip
    steps = 0
    for length in lengths:
        steps += length
    seen = _is_finite(observations[:steps]) and _is_finite(finals) and _is_finite(outputs[:steps])
    return 0 if seen and _is_finite(returns) and _is_finite(norms) else STOP


def _all_finite(batch: Batch, norms: np.ndarray) -> bool:
    seen = batch.lengths, batch.observations, batch.final_observations
    return not call(_check_finite, *seen, batch.outputs, batch.episode_returns, norms)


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
