"""Which episodes make up each run's next batch, and which kind of rollout plays them."""

from collections.abc import Sequence

import numpy as np

from pgrun.config.schema import Settings
from pgrun.envs.catalogue import EnvFacts
from pgrun.kernels.link import cpu_kernel
from pgrun.policy.policy import Policy
from pgrun.rollout.acting import NUMBER, RUN, SEED, START
from pgrun.rollout.base import Rollout
from pgrun.rollout.batch import Batch
from pgrun.rollout.compiled import CompiledRollout
from pgrun.rollout.gym_episodes import GymRollout
from pgrun.rollout.workers import ParallelGymRollout
from pgrun.system.processes import Cores


def is_compiled(settings: Settings, env: EnvFacts) -> bool:
    return bool(env.dynamics) and not settings.net.target


def make_rollout(
    runs: Sequence[Settings], policy: Policy, env: EnvFacts, cores: Cores, greedy: bool = False
) -> Rollout:
    if not is_compiled(runs[0], env):
        if cores.count > 1 and cores.start_method:
            return ParallelGymRollout(policy, env, runs, cores, greedy)
        return GymRollout(policy, env, runs[0].env, greedy)
    if policy.parameters.values.is_cpu:
        return CompiledRollout(policy, env, greedy)
    from pgrun.rollout.cuda import CudaRollout

    return CudaRollout(policy, env, greedy)


def schedule(
    seeds: np.ndarray, first: np.ndarray, counts: np.ndarray, starts: np.ndarray | None = None
) -> np.ndarray:
    """`counts` consecutive episodes for each run from number `first`, sharing `starts` if given."""
    rows = np.empty((sum(counts.tolist()), 4), np.int64)
    _fill_schedule(
        seeds, first, counts, first if starts is None else starts, starts is not None, rows
    )
    return rows


@cpu_kernel
def _fill_schedule(
    seeds: np.ndarray,
    first: np.ndarray,
    counts: np.ndarray,
    starts: np.ndarray,
    shared: bool,
    rows: np.ndarray,
) -> None:
    row = 0
    for run in range(len(seeds)):
        for number in range(first[run], first[run] + counts[run]):
            rows[row, RUN], rows[row, SEED], rows[row, NUMBER] = run, seeds[run], number
            rows[row, START] = starts[run] if shared else number
            row += 1


class Batches:
    def __init__(self, runs: Sequence[Settings], rollout: Rollout) -> None:
        self.rollout = rollout
        self.seeds = np.array([run.seed for run in runs])
        self._shared_start = runs[0].shared_start
        self._by_steps = runs[0].steps_per_update is not None
        self._sizes = np.array([run.steps_per_update or run.episodes_per_update for run in runs])
        self._mean_lengths = np.full(len(runs), float(rollout.env.max_episode_steps))

    def collect(self, active: np.ndarray, first: np.ndarray, purpose: int) -> Batch:
        """A batch for each active run, starting at its episode number `first`."""
        starts = first if self._shared_start else None
        if not self._by_steps:
            return self.rollout.play(
                schedule(self.seeds, first, self._sizes * active, starts), purpose
            )

        # Play in rounds, guessing how many episodes are missing. The guesses cost time but cannot
        # change the batch, which is the shortest run of consecutive episodes with enough steps.
        missing, played, rounds = self._sizes * active, np.zeros_like(first), []
        while (missing > 0).any():
            counts = np.ceil(0.9 * missing.clip(0) / self._mean_lengths).astype(np.int64)
            part = self.rollout.play(schedule(self.seeds, first + played, counts, starts), purpose)
            rounds.append(part)
            played += counts
            missing -= part.by_run.lengths
            np.divide(self._sizes - missing, played, out=self._mean_lengths, where=played > 0)

        everything = Batch.join(rounds)
        order = np.argsort(everything.run, kind="stable")
        lengths, totals = everything.lengths[order], self._sizes * active - missing
        steps_before = lengths.cumsum() - lengths - (totals.cumsum() - totals).repeat(played)
        return everything.select(order[steps_before < self._sizes.repeat(played)])
