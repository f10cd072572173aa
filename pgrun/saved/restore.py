"""Choose a saved policy from a run's checkpoint, and put it back into a `Policy`."""

import os
from pathlib import Path

import numpy as np

from pgrun.config.checks import check
from pgrun.envs.catalogue import EnvFacts
from pgrun.envs.saved_spaces import check_spaces_fit, keep_scale
from pgrun.messages import UsageError
from pgrun.plugins.digests import check_variables
from pgrun.plugins.imports import check_trust
from pgrun.policy.policy import Backend, Policy
from pgrun.reports.history import History
from pgrun.reports.options import Options
from pgrun.reports.scoring import rank_training
from pgrun.rollout.base import Rollout
from pgrun.rollout.gym_rollout import make_rollout
from pgrun.store.checkpoint import Checkpoint, read_checkpoint, rows_of
from pgrun.store.directory import existing, find_runs
from pgrun.store.run import read_record, run_paths
from pgrun.system.processes import Cores
from pgrun.text import shown_path


def open_policy(folder: Path, which: str, trust: bool) -> Checkpoint:
    checkpoint = read_checkpoint(folder)
    check_trust(checkpoint.settings, folder, trust)
    return checkpoint.choose(which)


def only_run(directory: str | os.PathLike[str]) -> Path:
    root = existing(directory)
    if len(paths := run_paths(root) or [root]) > 1:
        raise UsageError(f"{directory} holds {len(paths)} runs. {_advice_on_choosing(root)}")
    return paths[0]


def _advice_on_choosing(root: Path) -> str:
    """Which of the runs under `root` to name, for a command that takes only one."""
    runs = find_runs(root)
    rankings = rank_training([History(run) for run in runs], Options())
    winners = [(ranking, shown_path(path)) for ranking in rankings if (path := ranking.best_run())]
    if len(winners) == 1:
        return f"Name one. The best is {winners[0][1]}"
    if winners:
        ranking, best = winners[0]
        return f"Name one. On {ranking.title()} at {ranking.scored_at}, the best is {best}"
    seeds = (row.best_seed() for ranking in rankings for row in ranking.rows)
    example = next(filter(None, seeds), runs[0])
    return f"They cannot be ranked, so name one, such as {shown_path(example.path)}"


def restore(saved: Checkpoint, env: EnvFacts, threads: int = 1) -> Policy:
    """As a population of one, on the CPU."""
    settings = saved.settings
    check(settings, env)  # a checkpoint can name any size
    check_spaces_fit(saved.spaces, env.spaces, shown_path(saved.path))
    policy = Policy([settings], env, Backend(settings, "cpu", threads))
    saved.check_fit(*rows_of(policy.state(), np.array([0])))
    keep_scale(policy.actions, saved.spaces)
    policy.load_state({name: value[None] for name, value in saved.policy.items()})
    return policy


def rollout_for(
    saved: Checkpoint, policy: Policy, env: EnvFacts, cores: Cores, greedy: bool = False
) -> Rollout:
    """On a new instance of the environment, in the state that it had when that policy was saved."""
    check_variables(read_record(saved.path, saved.settings).task, saved.path)
    rollout = make_rollout([saved.settings], policy, env, cores, greedy)
    rollout.start_in(saved.environment_state)
    return rollout
