"""`pgrun variance`: how noisy each estimator's gradient is, on the same episodes of one policy."""

import contextlib
from collections.abc import Iterator, Sequence

import numpy as np
import torch
from msgspec.structs import replace

from pgrun.analysis import statistics
from pgrun.analysis.saved import MID_TRAINING, Saved, open_only_run, restore
from pgrun.analysis.variance_output import Noise, show_noise
from pgrun.compiled.threads import Threads
from pgrun.config import Baseline, Plugin, Settings
from pgrun.envs.catalogue import inspect_env
from pgrun.errors import UsageError
from pgrun.estimator.baselines import BASELINES
from pgrun.estimator.baselines.base import Context
from pgrun.estimator.gradient import Estimator
from pgrun.estimator.weights import step_weights
from pgrun.processes import torch_as_pgrun_needs, usable_cores
from pgrun.randomness import ANALYSIS
from pgrun.rollout.batches import make_rollout, schedule
from pgrun.sweep.jobs import MAX_LINEAR_OBSERVATION_SIZE

RETURNS = ("total", "to_go", "discounted_to_go")
_FITTING_BATCHES, _FITTING_PASSES = 100, 3
_MAX_GRADIENT_VALUES = 500_000_000


def compare_estimators(
    directory: str, batches: int, batch_size: int, checkpoint: str | None, trust: bool
) -> None:
    saved = open_only_run(directory, checkpoint or MID_TRAINING, trust)
    with torch_as_pgrun_needs():
        results = measure(saved, batches, batch_size)
    show_noise(saved, results, batches, batch_size)


def measure(saved: Saved, batches: int, batch_size: int) -> list[Noise]:
    settings, cores = saved.run.settings, usable_cores(None, fresh_process=True)
    env, threads = inspect_env(settings.env), Threads(cores.count)
    policy = restore([saved], env, threads)
    if (values := batches * policy.parameters.values.numel()) > _MAX_GRADIENT_VALUES:
        raise UsageError(
            f"That is {values:,} gradient values, and the limit is {_MAX_GRADIENT_VALUES:,}. Lower --batches."
        )

    seed, size = np.array([settings.seed]), np.array([batch_size])
    with contextlib.closing(make_rollout([settings], policy, env, cores)) as rollout:
        drawn = [
            policy.as_seen(
                rollout.play(
                    schedule(seed, first, size, first if settings.shared_start else None), ANALYSIS
                )
            )
            for first in np.arange(batches + _FITTING_BATCHES)[:, None] * batch_size
        ]
    measured, fitting = drawn[:batches], drawn[batches:]

    def fitted(variant: Settings) -> Estimator:
        context = Context(
            [variant], env.observation_size, env.max_episode_steps, torch.device("cpu"), threads
        )
        estimator = Estimator(context)
        learns = variant.baseline.target or variant.baseline.name in ("running", "linear", "value")
        for episodes in fitting * (_FITTING_PASSES if learns else 0):
            estimator.fit(episodes, estimator.weigh(episodes).returns)
        return estimator

    def gradients(estimator: Estimator, weights: Sequence[torch.Tensor]) -> np.ndarray:
        pairs = zip(measured, weights, strict=True)
        return torch.cat(
            [estimator.differentiate(policy, *pair).gradient for pair in pairs]
        ).numpy()

    reference, results = None, []
    gamma = np.array([settings.gamma])
    for name, variant, kinds in _variants(settings, env.observation_size):
        estimator = fitted(variant)
        advantages = [estimator.weigh(episodes).advantages for episodes in measured]
        for kind in kinds:
            weights = [
                step_weights(kind, episodes, own, gamma, variant.normalize_advantages)
                for episodes, own in zip(measured, advantages, strict=True)
            ]
            draws = gradients(estimator, weights)
            reference = draws if reference is None else reference
            results.append(noise_of(kind, name, draws, reference))
    threads.close()
    order = [*BASELINES, settings.baseline.target]
    return sorted(
        results,
        key=lambda r: (
            r.baseline not in order,
            RETURNS.index(r.returns),
            order.index(r.baseline) if r.baseline in order else 0,
        ),
    )


def _variants(
    settings: Settings, observation_size: int
) -> Iterator[tuple[str, Settings, Sequence[str]]]:
    """Each baseline, bare of extras, then the run's own estimator if it has any.

    The very first is the reference: unbiased, and quiet.
    """
    bare = replace(
        settings,
        entropy_bonus=0.0,
        normalize_advantages=False,
        loss=Plugin(),
        critic=replace(settings.critic, gae_lambda=1.0, bootstrap=False),
    )
    for name in reversed(BASELINES):
        if name != "linear" or observation_size <= MAX_LINEAR_OBSERVATION_SIZE:
            yield name, replace(bare, baseline=Baseline(name=name)), RETURNS[::-1]  # type: ignore[arg-type]
    if settings.baseline.target:
        yield settings.baseline.target, bare, RETURNS
    if bare != (settings if settings.has_critic else replace(settings, critic=bare.critic)):
        extra = f" + {settings.loss.target}" if settings.loss.target else ""
        name = settings.baseline.target or settings.baseline.name
        yield f"{name}{extra} (with this run's extras)", settings, [settings.returns]


def noise_of(returns: str, baseline: str, draws: np.ndarray, reference: np.ndarray) -> Noise:
    """From gradients [batches, parameters], and the reference estimator's on the same batches.

    The product of two mean gradients is estimated from pairs of different batches. A batch paired
    with itself would add its noise to the signal.
    """
    own, theirs = draws.astype(np.float64), reference.astype(np.float64)
    grams = own @ own.T, own @ theirs.T, theirs @ theirs.T

    def measures(picks: np.ndarray) -> np.ndarray:
        """[resamples, batches] of batch numbers to [3, resamples]."""
        counts = np.array([np.bincount(row, minlength=len(own)) for row in picks], float)
        pairs = len(own) ** 2 - (counts**2).sum(1)
        signal, shared, their_signal = (
            (((counts @ gram) * counts).sum(1) - counts**2 @ gram.diagonal()) / pairs
            for gram in grams
        )
        variance = counts @ grams[0].diagonal() / len(own) - signal
        has_signal = (signal > 0) & (their_signal > 0)
        cosine = np.where(has_signal, shared / np.sqrt(np.abs(signal * their_signal)), 0).clip(
            -1, 1
        )
        return np.array([variance, np.nan_to_num(signal.clip(0) / variance), cosine])

    batches = np.arange(len(own))
    table = np.c_[measures(batches[None]), statistics.interval(batches, measures, 500).T]
    if table[1, 1] == 0:  # a mean that is lost in the noise has no direction to compare
        table[2] = np.nan
    return Noise(returns, baseline, *map(tuple, table.tolist()))
