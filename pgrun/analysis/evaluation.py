"""`pgrun eval`: fresh episodes on Gymnasium's own environment."""

import contextlib
import math
import sys
import traceback
from collections.abc import Iterator, Sequence

import numpy as np
from msgspec.structs import replace

from pgrun.analysis import statistics
from pgrun.analysis.saved import Saved, open_only_run, open_saved, restore
from pgrun.analysis.video import record
from pgrun.envs.catalogue import inspect_env
from pgrun.errors import UsageError
from pgrun.kernels.randomness import TESTING
from pgrun.rollout.base import Request
from pgrun.rollout.choose import make_rollout
from pgrun.rollout.faults import find_faults
from pgrun.store.directory import existing, find_runs
from pgrun.store.files import write_json
from pgrun.sweep.planning import largest_piece, populations
from pgrun.system.numerics import repeatable_numerics
from pgrun.system.processes import usable_cores
from pgrun.text import number, shown_path, span, table, typed_path

# Episodes for each run in one go, which bounds the memory that their steps take.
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
    saved = {run.path: open_saved(run.path, which, trust) for run in ready or runs}

    rows = {}
    with repeatable_numerics(any(one.run.settings.uses_torch for one in saved.values())):
        if video:
            record(open_only_run(root, which, trust), greedy, typed_path(video))
        for group in populations([one.run for one in saved.values()]):
            try:
                for one, returns in _play([saved[run.path] for run in group], episodes, greedy):
                    rows[one.run.path] = _save(one, returns, which, greedy)
            except Exception as error:
                if len(saved) == 1:
                    raise
                print(
                    error if isinstance(error, UsageError) else traceback.format_exc(),
                    file=sys.stderr,
                )
    print(
        f"{episodes} {'greedy' if greedy else 'sampled'} episodes of checkpoint {which}, in eval.json"
    )
    lines = [rows.get(path, [shown_path(path), "-", "not evaluated", "-"]) for path in saved]
    print(table([["run", "trained episodes", "mean return", "95% interval"], *lines], 1))
    if len(rows) < len(saved):
        raise UsageError(f"{len(saved) - len(rows)} of {len(saved)} runs could not be evaluated.")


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
    write_json(saved.run.path / "eval.json", result)
    return [
        shown_path(saved.run.path),
        f"{saved.kept.episodes:,}",
        number(returns.mean()),
        span(low, high),
    ]


def _play(
    saved: Sequence[Saved], episodes: int, greedy: bool
) -> Iterator[tuple[Saved, np.ndarray]]:
    env = inspect_env(replace(saved[0].run.settings.env, compiled=False))
    most = min(largest_piece([one.run for one in saved], env, "cpu"), 8)
    for first in range(0, len(saved), most):
        part = saved[first : first + most]
        runs, policy = [one.run.settings for one in part], restore(part, env)
        seeds, returns = np.array([run.seed for run in runs]), []
        rollout = make_rollout(runs[0], policy, env, usable_cores(None, fresh_process=True), greedy)
        with contextlib.closing(rollout):
            for done in range(0, episodes, _EPISODES_AT_ONCE):
                counts = np.full_like(seeds, min(_EPISODES_AT_ONCE, episodes - done))
                played = rollout.play(Request(TESTING, seeds, np.full_like(seeds, done), counts))
                for row, fault in find_faults(
                    played, np.zeros(len(part)), np.full_like(seeds, done)
                ).items():
                    raise UsageError(f"{shown_path(part[row].run.path)}: {fault}")
                returns.append(played.episode_returns.reshape(len(part), -1))
        yield from zip(part, np.concatenate(returns, axis=1), strict=True)
