"""Choose a saved policy from a run's checkpoint, and put it back into a `Policy`."""

import dataclasses
import os

import numpy as np

from pgrun.config.checks import check
from pgrun.envs.catalogue import EnvFacts
from pgrun.envs.saved_spaces import check_spaces_fit
from pgrun.errors import UsageError
from pgrun.plugins.digests import check_variables
from pgrun.plugins.imports import check_trust
from pgrun.policy.policy import Backend, Policy
from pgrun.rollout.base import Rollout
from pgrun.rollout.gym_rollout import GymRollout, make_rollout
from pgrun.state import State, within
from pgrun.store.checkpoint import Snapshot, check_fit, choose, read_checkpoint, rows_of
from pgrun.store.directory import existing
from pgrun.store.run import Run, run_paths
from pgrun.system.processes import Cores
from pgrun.text import shown_path


@dataclasses.dataclass(frozen=True)
class Saved:
    run: Run  # with the checkpoint's own settings
    snapshot: Snapshot
    environment: State  # as it was at the latest checkpoint
    spaces: str | None  # as in the checkpoint


def open_saved(folder: os.PathLike[str], which: str, trust: bool) -> Saved:
    path = existing(folder)
    checkpoint = read_checkpoint(path)
    check_trust(checkpoint.settings, path, trust)
    environment = within("environment", checkpoint.tensors)
    snapshot = choose(checkpoint, which)
    return Saved(Run(path, checkpoint.settings), snapshot, environment, checkpoint.spaces)


def open_only_run(directory: str | os.PathLike[str], which: str, trust: bool) -> Saved:
    root = existing(directory)
    paths = run_paths(root) or [root]
    if len(paths) > 1:
        from pgrun.reports.sweep import advice_on_choosing

        raise UsageError(f"{directory} holds {len(paths)} runs. {advice_on_choosing(root)}")
    return open_saved(paths[0], which, trust)


def restore(saved: Saved, env: EnvFacts, threads: int = 1) -> Policy:
    """As a population of one, on the CPU."""
    settings = saved.run.settings
    check(settings, env)  # a checkpoint can name any size
    check_spaces_fit(saved.spaces, env.spaces, shown_path(saved.run.path))
    policy = Policy([settings], env, Backend(settings, "cpu", threads))
    check_fit(saved.run.path, saved.snapshot.tensors, *rows_of(policy.state(), np.array([0])))
    policy.load_state({name: value[None] for name, value in saved.snapshot.tensors.items()})
    return policy


def rollout_for(
    saved: Saved, policy: Policy, env: EnvFacts, cores: Cores, greedy: bool = False
) -> Rollout:
    """On a new instance of the environment, under wrappers in the state that training left them."""
    check_variables(saved.run.read_summary().sources, saved.run.path)
    rollout = make_rollout([saved.run.settings], policy, env, cores, greedy)
    if isinstance(rollout, GymRollout):
        rollout.wrappers_state = saved.environment.get("state")
    return rollout
