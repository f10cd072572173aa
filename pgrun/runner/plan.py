"""Turn jobs into runs: complete and check their settings, and name their directories."""

import dataclasses
import hashlib
import re
from collections.abc import Sequence
from pathlib import Path

from msgspec.structs import replace

from pgrun.config import schema
from pgrun.config.checks import check
from pgrun.config.schema import Settings
from pgrun.envs.catalogue import EnvFacts, inspect_env
from pgrun.envs.saved_spaces import check_spaces_fit
from pgrun.errors import UsageError
from pgrun.store.origin import open_origin, origin_directory
from pgrun.store.run import Run
from pgrun.text import shown_path

_MAX_NAME_BYTES = 120
_CONV = {"name": "conv", "hidden": [512], "activation": "relu"}  # as in conf/net/conv.yaml


@dataclasses.dataclass(frozen=True)
class Job:
    """One point of a sweep, with `num_seeds` runs. `name` is empty if nothing varies but the seed."""

    name: str
    settings: Settings


class EnvCatalogue:
    """Makes each distinct environment once."""

    def __init__(self) -> None:
        self._known: dict[str, EnvFacts] = {}

    def __call__(self, settings: Settings) -> EnvFacts:
        key = repr(settings.env)
        if key not in self._known:
            self._known[key] = facts = inspect_env(settings.env)
            self._known[repr(_completed(settings, facts).env)] = facts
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
    if (count := sum(job.settings.num_seeds for job in jobs)) > schema.MAX_RUNS:
        raise UsageError(
            f"That is {count:,} runs, and the limit is {schema.MAX_RUNS:,}. Use fewer values or seeds."
        )
    runs: dict[Path, Run] = {}
    for job in jobs:
        settings = _completed(job.settings, envs(job.settings))
        check(settings, envs(settings))
        if envs(settings).normalises_observations:  # saved runs that have it still open
            raise UsageError(
                "The wrapper NormalizeObservation keeps statistics that no saved policy would have. "
                "Remove it, and set normalize_observations=true."
            )
        for seed in range(settings.seed, settings.seed + settings.num_seeds):
            path = root if alone and count == 1 else root / job.name / f"seed_{seed}"
            if path in runs:
                raise UsageError(
                    f"Seed {seed} would run twice with the same settings. Remove the repeated value, "
                    "or keep swept seeds num_seeds apart."
                )
            runs[path] = Run(path, replace(settings, seed=seed, num_seeds=1, output_dir=None))
    _check_origins([run for run in runs.values() if run.settings.init.origin], envs)
    return list(runs.values())


def _check_origins(runs: Sequence[Run], envs: EnvCatalogue) -> None:
    distinct = {
        (origin_directory(settings), settings.init.checkpoint, repr(settings.env)): settings
        for settings in (run.settings for run in runs)
    }
    for settings in distinct.values():
        origin = open_origin(settings)
        check_spaces_fit(
            origin.checkpoint.spaces, envs(settings).spaces, shown_path(origin.directory)
        )


def _completed(settings: Settings, env: EnvFacts) -> Settings:
    resolved = replace(
        settings.env, max_episode_steps=env.max_episode_steps, solved_at=env.solved_at
    )
    net = settings.net
    if net.name == "auto":
        net = replace(net, **_CONV) if env.is_image else replace(net, name="medium")
    return replace(settings, env=resolved, net=net)
