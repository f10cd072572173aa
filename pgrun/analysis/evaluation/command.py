"""`pgrun eval`: fresh episodes on Gymnasium's own environment."""

import contextlib
import math
import sys
import traceback

import numpy as np
from msgspec.structs import replace

from pgrun.analysis import statistics
from pgrun.analysis.saved import Saved, open_only_run, open_saved, restore, rollout_for
from pgrun.analysis.video import record
from pgrun.config.imports import check_trust
from pgrun.envs.catalogue import inspect_env
from pgrun.errors import UsageError
from pgrun.kernels.randomness import TESTING
from pgrun.rollout.base import Request
from pgrun.rollout.faults import find_faults
from pgrun.store.directory import existing, find_runs
from pgrun.store.files import StorageError, json_bytes
from pgrun.store.results import write_result
from pgrun.system.numerics import repeatable_numerics
from pgrun.text import number, shown_path, span, table, typed_path

# Episodes in one go, which bounds the memory that their steps take.
_EPISODES_AT_ONCE = 50


def evaluate(
    directory: str,
    episodes: int,
    greedy: bool,
    video: str | None,
    checkpoint: str | None,
    trust: bool,
) -> None:
    root, which = existing(directory), checkpoint or "last"
    runs = find_runs(root)
    # With no checkpoint at all, opening the first run gives the refusal.
    if ready := [run for run in runs if run.has_checkpoint]:
        for run in runs:
            if not run.has_checkpoint:
                print(f"Skipped {shown_path(run.path)}, which has no checkpoint.", file=sys.stderr)
    for run in ready or runs:
        check_trust(run.settings, run.path, trust)
    if video:
        record(open_only_run(root, which, trust), greedy, typed_path(video))

    lines, failures = [], 0
    for run in ready or runs:
        try:
            saved = open_saved(run.path, which, trust)
            lines.append(_save(saved, _play(saved, episodes, greedy), which, greedy))
        except (Exception, SystemExit) as error:
            if len(ready) <= 1 and not isinstance(error, SystemExit):
                raise
            print(
                error if isinstance(error, UsageError) else traceback.format_exc(), file=sys.stderr
            )
            lines.append([shown_path(run.path), "-", "not evaluated", "-"])
            failures += 1
    print(f"{episodes} {'greedy' if greedy else 'sampled'} episodes of checkpoint {which}")
    print(table([["run", "trained episodes", "mean return", "95% interval"], *lines], 1))
    if failures:
        raise UsageError(f"{failures} of {len(ready)} runs could not be evaluated.")


def _save(saved: Saved, returns: np.ndarray, which: str, greedy: bool) -> list[str]:
    """Write eval.json, and give the run's row of the table."""
    low, high = statistics.interval(returns, statistics.mean).tolist()
    result = {
        "checkpoint": which,
        "trained_episodes": saved.kept.episodes,
        "greedy": greedy,
        "episodes": len(returns),
        "mean_return": float(returns.mean()),
        "interval": None if math.isnan(low) else [low, high],
        "returns": returns.tolist(),
    }
    try:
        write_result(saved.run.path / "eval.json", json_bytes(result))
    except StorageError as error:  # as in someone else's directory
        print(f"{error} The result is only printed.", file=sys.stderr)
    return [
        shown_path(saved.run.path),
        f"{saved.kept.episodes:,}",
        number(returns.mean()),
        span(low, high),
    ]


def _play(saved: Saved, episodes: int, greedy: bool) -> np.ndarray:
    settings = saved.run.settings
    env, returns = inspect_env(replace(settings.env, compiled=False)), []
    with (
        repeatable_numerics(settings.uses_torch),
        contextlib.closing(rollout_for(saved, restore(saved, env), env, greedy)) as rollout,
    ):
        for done in range(0, episodes, _EPISODES_AT_ONCE):
            count = min(_EPISODES_AT_ONCE, episodes - done)
            played = rollout.play(Request.for_one_run(TESTING, settings.seed, done, count))
            if faults := find_faults(played, np.zeros(1), np.array([done])):
                raise UsageError(f"{shown_path(saved.run.path)}: {faults[0]}")
            returns.append(played.episode_returns)
    return np.concatenate(returns)
