"""Continuing an Optuna study. Its command, run again, asks for the same trials and finds their scores."""

import os
import re
import zlib
from contextvars import ContextVar
from pathlib import Path

import msgspec
from omegaconf import DictConfig

from pgrun.cli.hydra_internals import unresolved
from pgrun.errors import UsageError
from pgrun.store.files import write_json

RECORD, _RESULTS = ".pgrun-study.json", "optimization_results.yaml"
is_resuming = ContextVar("is_resuming", default=False)


def make_repeatable(config: DictConfig, root: Path) -> bool:
    """Give the sampler a seed. False for other sweeps, and for a study that would not repeat."""
    sweeper = config.hydra.sweeper
    if "Optuna" not in sweeper._target_ or sweeper.storage or "seed" not in sweeper.sampler:
        return False
    if sweeper.sampler.seed is None:
        sweeper.sampler.seed = zlib.crc32(os.fsencode(root))  # a requeued job finds the same
    return True


def record(config: DictConfig, root: Path) -> None:
    """Without the launcher, which `resume` chooses anew."""
    hydra = config.hydra
    typed = unresolved(hydra.overrides, "hydra")
    kept = [a for a in typed if re.match(r"[+~]*hydra[./]sweeper\b", a)]
    if any(re.match(r"\+*hydra\.(job\.env_|searchpath)", argument) for argument in typed):
        return  # the trials depend on them, but they may hold secrets
    arguments = ["-m", "--config-name", hydra.job.config_name]
    for source in hydra.runtime.config_sources:
        arguments += ["--config-dir", source.path] * (source.provider == "user")
    arguments += [*unresolved(hydra.overrides, "task"), *kept]
    write_json(
        root / RECORD, [*arguments, f"hydra.sweeper.sampler.seed={hydra.sweeper.sampler.seed}"]
    )


def unfinished_command(root: Path) -> list[str] | None:
    """The arguments of the study in `root`, if it has not ended."""
    if not (root / RECORD).exists() or (root / _RESULTS).exists():
        return None
    try:
        return msgspec.json.decode((root / RECORD).read_bytes(), type=list[str])
    except msgspec.DecodeError as error:
        raise UsageError(f"{root / RECORD} is damaged: {error}. Delete it.") from None
