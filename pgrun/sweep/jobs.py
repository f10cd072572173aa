"""Turn jobs into runs: complete their settings, refuse bad ones, and name their directories."""

import dataclasses
import hashlib
import re
from collections.abc import Sequence
from itertools import pairwise
from pathlib import Path

import msgspec
from msgspec.structs import replace

from pgrun import config
from pgrun.config import Settings
from pgrun.envs.catalogue import EnvFacts, inspect_env
from pgrun.errors import UsageError
from pgrun.locate import locate
from pgrun.store.run import Run

MAX_LINEAR_OBSERVATION_SIZE = 1024
_MAX_NAME_BYTES = 120


@dataclasses.dataclass(frozen=True)
class Job:
    """One point of a sweep, with `num_seeds` runs. `name` is empty if nothing varies but the seed."""

    name: str
    settings: Settings


class EnvCatalogue:
    """Makes each distinct environment once."""

    def __init__(self) -> None:
        self._known: dict[bytes, EnvFacts] = {}

    def __call__(self, settings: Settings) -> EnvFacts:
        key = msgspec.json.encode(settings.env)
        if key not in self._known:
            self._known[key] = facts = inspect_env(settings.env)
            self._known[msgspec.json.encode(_completed(settings, facts).env)] = facts
        return self._known[key]


def job_name(varied: Sequence[tuple[str, str]]) -> str:
    """Such as `gamma_0.9,baseline_value`. Text that a path cannot hold is replaced, and a hash added."""
    plain = ",".join(f"{key}_{value}" for key, value in varied)
    listed = re.sub(r"\[([\d,]*)\]", lambda match: match[1].replace(",", "x") or "none", plain)
    name = re.sub(r"[^\w.,+-]+", "-", listed).encode()[:_MAX_NAME_BYTES].decode(errors="ignore")
    if name == listed and not name.endswith("."):
        return name
    return f"{name.strip('.-')}-{hashlib.sha256(plain.encode()).hexdigest()[:6]}"


def runs_of(jobs: Sequence[Job], root: Path, envs: EnvCatalogue, alone: bool) -> list[Run]:
    """`alone` puts a single run in `root` itself."""
    if (count := sum(job.settings.num_seeds for job in jobs)) > config.MAX_RUNS:
        raise UsageError(f"That is {count:,} runs, and the limit is {config.MAX_RUNS:,}.")
    runs: dict[Path, Run] = {}
    for job in jobs:
        settings = _completed(job.settings, envs(job.settings))
        check(settings, envs(settings))
        for seed in range(settings.seed, settings.seed + settings.num_seeds):
            path = root if alone and count == 1 else root / job.name / f"seed_{seed}"
            if path in runs:
                raise UsageError(
                    f"Seed {seed} would run twice with the same settings. Remove the repeated value, "
                    "or keep swept seeds num_seeds apart."
                )
            runs[path] = Run(path, replace(settings, seed=seed, num_seeds=1, output_dir=None))
    return list(runs.values())


def _completed(settings: Settings, env: EnvFacts) -> Settings:
    resolved = replace(
        settings.env, max_episode_steps=env.max_episode_steps, solved_at=env.solved_at
    )
    return replace(settings, env=resolved)


def parameter_count(settings: Settings, env: EnvFacts) -> int:
    """Of the built-in networks: the policy's and the critic's."""
    networks = [] if settings.net.target else [[*settings.net.hidden, env.actions.outputs]]
    networks += [[*settings.critic.hidden, 1]] if settings.has_critic else []
    layers = [pair for widths in networks for pair in pairwise([env.observation_size, *widths])]
    return sum((inputs + 1) * outputs for inputs, outputs in layers)


def batch_values(settings: Settings, env: EnvFacts) -> int:
    """Roughly how many numbers one run's batch holds. A huge time limit is seldom reached."""
    length = min(env.max_episode_steps, 1000)
    steps = (settings.steps_per_update or 0) + (settings.episodes_per_update or 1) * length
    return steps * (env.observation_size + env.actions.outputs + 8)


def check(settings: Settings, env: EnvFacts) -> None:
    config.check_combination(settings)
    for plugin in (settings.net, settings.baseline, settings.loss):
        if plugin.target:
            locate(plugin)
    if (count := parameter_count(settings, env)) > config.MAX_PARAMETERS:
        raise UsageError(
            f"net.hidden and critic.hidden make {count:,} parameters, "
            f"and the limit is {config.MAX_PARAMETERS:,}."
        )
    if (count := batch_values(settings, env)) > config.MAX_BATCH_VALUES:
        raise UsageError(
            f"One batch could hold {count:,} numbers, and the limit is {config.MAX_BATCH_VALUES:,}. "
            "Lower episodes_per_update or steps_per_update."
        )
    if settings.baseline.name == "linear" and env.observation_size > MAX_LINEAR_OBSERVATION_SIZE:
        raise UsageError(
            f"baseline=linear takes observations of up to {MAX_LINEAR_OBSERVATION_SIZE} numbers, "
            f"and these have {env.observation_size}. Use baseline=value."
        )
    if settings.init.bias is not None and len(settings.init.bias) != env.actions.outputs:
        raise UsageError(
            f"init.bias needs one number for each of the policy's {env.actions.outputs} outputs. "
            "Change it, or set init.bias=null."
        )
    if settings.env.action_mask and not env.actions.logits:
        raise UsageError("env.action_mask=true needs discrete actions.")
