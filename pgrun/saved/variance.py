"""`pgrun variance`: how noisy each estimator's gradient is, on the same episodes of one policy."""

import contextlib
import dataclasses
from collections.abc import Iterator, Sequence
from typing import get_args

import numpy as np
from matplotlib.figure import Figure
from matplotlib.ticker import EngFormatter, NullFormatter
from msgspec.structs import replace

from pgrun.config.checks import MAX_LINEAR_OBSERVATION_SIZE
from pgrun.config.schema import BaselineSettings, Plugin, Returns, Settings
from pgrun.envs.catalogue import inspect_env
from pgrun.estimator.baselines import BASELINES
from pgrun.estimator.baselines.base import Context
from pgrun.estimator.weights import step_weights
from pgrun.kernels.randomness import ANALYSIS
from pgrun.messages import UsageError
from pgrun.plugins.generators import repeatable_numerics
from pgrun.policy.policy import Backend
from pgrun.reports import statistics
from pgrun.reports.figures import COLOURS, rendered, styled
from pgrun.rollout.base import Request, Rollout, episodes_per_start
from pgrun.rollout.batch import Batch
from pgrun.saved.restore import only_run, open_policy, restore, rollout_for
from pgrun.store.checkpoint import MID_TRAINING, Checkpoint
from pgrun.store.results import write_result
from pgrun.system.processes import usable_cores
from pgrun.text import csv_bytes, shown_path, table
from pgrun.training.learner import make_estimator

Estimate = tuple[float, float, float]  # a value and its 95% interval

_MEASURES = {
    "variance": "Variance, summed over parameters",
    "signal_to_noise": "Signal to noise: |mean|² / variance",
    "agreement": "Cosine with the unbiased gradient",
}


@dataclasses.dataclass(frozen=True)
class Noise:
    returns: str
    baseline: str
    variance: Estimate
    signal_to_noise: Estimate
    agreement: Estimate


def show_noise(saved: Checkpoint, results: Sequence[Noise], batches: int, batch_size: int) -> None:
    settings, folder = saved.settings, saved.path
    title = (
        f"{settings.env.id}, gamma={settings.gamma:g}, "
        f"the policy after {saved.episodes:,} episodes: "
        f"{batches} gradients of {batch_size} episodes each"
    )
    columns = [f"{name}{part}" for name in _MEASURES for part in ("", "_low", "_high")]
    rows = [[r.returns, r.baseline, *r.variance, *r.signal_to_noise, *r.agreement] for r in results]
    write_result(folder / "variance.csv", csv_bytes([["returns", "baseline", *columns], *rows]))
    with styled():
        write_result(folder / "variance.png", rendered(_figure(title, results), "png"))

    def cell(estimate: Estimate, form: str) -> str:
        if np.isnan(estimate[0]):
            return "too noisy to tell"
        return "{} ({} to {})".format(*(format(value, form) for value in estimate))

    lines = [["returns", "baseline", "variance", "relative", "signal to noise", "agreement"]]
    for r in results:
        relative = (
            f"{r.variance[0] / results[0].variance[0]:.3g}" if results[0].variance[0] else "-"
        )
        lines.append(
            [
                r.returns,
                r.baseline,
                cell(r.variance, ".3g"),
                relative,
                cell(r.signal_to_noise, ".3g"),
                cell(r.agreement, ".2f"),
            ]
        )
    print(f"{title}\n{table(lines, 2)}")
    print(
        "In brackets: 95% intervals. Agreement is the cosine similarity with the unbiased mean gradient."
    )
    if max(r.signal_to_noise[1] for r in results) == 0:
        print(
            "No gradient stands out from the noise here. Try an earlier --checkpoint, or more --batches."
        )
    print(f"Saved {shown_path(folder / 'variance.png')} and variance.csv")


def _figure(title: str, results: Sequence[Noise]) -> Figure:
    figure = Figure((12, 1.4 + 0.26 * len(results)))
    figure.suptitle(f"{title}, with 95% intervals", fontsize=11)
    kinds = list(dict.fromkeys(result.returns for result in results))
    colours = [COLOURS[kinds.index(result.returns)] for result in results]
    rows = np.arange(len(results))
    panels = figure.subplots(1, len(_MEASURES), sharey=True)
    for axes, (name, label) in zip(panels, _MEASURES.items(), strict=True):
        values, lows, highs = np.array([getattr(result, name) for result in results]).T
        axes.hlines(rows, lows, highs, colors=colours)
        axes.scatter(values, rows, c=colours, s=22)
        axes.set_xlabel(label)
        if name != "agreement" and values.min() > 0 and values.max() > 20 * values.min():
            axes.set_xscale("log")
            axes.xaxis.set_major_formatter(EngFormatter(sep=""))
            axes.xaxis.set_minor_formatter(NullFormatter())
    panels[0].set_yticks(rows, [f"{r.returns}, {r.baseline}"[:60] for r in results], fontsize=9)
    panels[0].invert_yaxis()
    return figure


RETURNS = get_args(Returns)
_FITTING_BATCHES, _FITTING_PASSES = 100, 3
_MAX_VALUES = 1_000_000_000


def compare_estimators(
    directory: str, batches: int, batch_size: int, checkpoint: str | None, trust: bool
) -> None:
    saved = open_policy(only_run(directory), checkpoint or MID_TRAINING, trust)
    if batch_size % (group := saved.settings.group_size or 1):
        raise UsageError(f"--batch-size must be a multiple of the run's group_size, {group}.")
    with repeatable_numerics(saved.settings.uses_torch):
        results = measure(saved, batches, batch_size)
    show_noise(saved, results, batches, batch_size)


def measure(saved: Checkpoint, batches: int, batch_size: int) -> list[Noise]:
    settings = replace(saved.settings, update="batch")  # the policy and the critic stand still
    env, cores = inspect_env(settings.env), usable_cores()
    policy, backend = restore(saved, env, cores.count), Backend(settings, "cpu", cores.count)
    _check_size(batches * policy.network.parameters.size, "gradients")
    with contextlib.closing(rollout_for(saved, policy, env, cores)) as rollout:
        drawn = _draw(rollout, settings, batches + _FITTING_BATCHES, batch_size)
    measured, fitting = drawn[:batches], drawn[batches:]

    reference, results, gamma = None, [], np.array([settings.gamma])
    for name, variant, kinds in _variants(settings, env.observation_size):
        estimator = make_estimator(Context([variant], policy, env.max_episode_steps, backend))
        learns = bool(estimator.baseline.state())
        for batch in fitting * _FITTING_PASSES if learns else ():
            estimator.fit(batch, estimator.estimate(batch).returns)
        estimates = [estimator.estimate(batch) for batch in measured]
        for kind in kinds:
            gradients = []
            for batch, own in zip(measured, estimates, strict=True):
                if kind != variant.returns:  # the same G and b under another kind of weight
                    own = own._replace(
                        weights=step_weights(
                            kind, batch.layout, own.returns, own.baseline, gamma, False
                        )
                    )
                gradients.append(estimator.objective(policy, batch, own).gradient(batch.outputs))
            draws = np.concatenate(gradients)
            reference = draws if reference is None else reference
            results.append(noise_of(kind, name, draws, reference))
    places = {name: place for place, name in enumerate(BASELINES)}
    return sorted(
        results, key=lambda r: (RETURNS.index(r.returns), places.get(r.baseline, len(places)))
    )


def _draw(rollout: Rollout, settings: Settings, batches: int, batch_size: int) -> list[Batch]:
    drawn = []
    for first in range(0, batches * batch_size, batch_size):
        request = Request.for_one_run(ANALYSIS, settings.seed, first, batch_size)
        request = request._replace(group_size=episodes_per_start(settings))
        drawn.append(rollout.policy.as_seen(rollout.play(request)))
        _check_size(batches * len(drawn[0].rewards) * rollout.env.values_per_step, "episodes")
    return drawn


def _check_size(values: int, what: str) -> None:
    if values > _MAX_VALUES:
        raise UsageError(
            f"The {what} would hold {values:,} numbers, and the limit is {_MAX_VALUES:,}. "
            "Lower --batches or --batch-size."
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
        weights=Plugin(),
        critic=replace(settings.critic, gae_lambda=1.0, bootstrap=False),
    )
    suits_linear = observation_size <= MAX_LINEAR_OBSERVATION_SIZE and not settings.env.as_index
    for name in reversed(BASELINES):
        if name != "linear" or suits_linear:
            yield name, replace(bare, baseline=BaselineSettings(name=name)), RETURNS[::-1]  # type: ignore[arg-type]
    if settings.baseline.target:
        yield settings.baseline.target, bare, RETURNS
    if bare != (settings if settings.has_critic else replace(settings, critic=bare.critic)):
        extra = "".join(
            f" + {own.target}" for own in (settings.weights, settings.loss) if own.target
        )
        name = settings.baseline.target or settings.baseline.name
        yield f"{name}{extra} (with this run's extras)", settings, [settings.returns]


def noise_of(returns: str, baseline: str, draws: np.ndarray, reference: np.ndarray) -> Noise:
    """From gradients [batches, parameters], and the reference estimator's on the same batches.

    The product of two mean gradients is estimated from pairs of different batches. A batch paired
    with itself would add its noise to the signal.
    """
    own, theirs = draws.astype(np.float64), reference.astype(np.float64)
    grams = own @ own.T, own @ theirs.T, theirs @ theirs.T

    def measures(counts: np.ndarray) -> np.ndarray:
        """[resamples, batches] of how often each batch counts, to [3, resamples]."""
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

    resampled = measures(np.concatenate([*statistics.resampled_counts(len(own), 500)], dtype=float))
    table = np.c_[measures(np.ones((1, len(own)))), statistics.percentile_interval(resampled).T]
    if table[1, 1] == 0:  # a mean that is lost in the noise has no direction to compare
        table[2] = np.nan
    return Noise(returns, baseline, *map(tuple, table.tolist()))
