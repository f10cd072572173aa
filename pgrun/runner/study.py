"""Continuing an Optuna study. Its command, run again, asks for the same trials and finds their scores."""

import contextlib
import os
import random
import re
import zlib
from collections.abc import Iterator
from contextvars import ContextVar
from pathlib import Path

import msgspec
from omegaconf import DictConfig

from pgrun.config.compose import config_options
from pgrun.config.hydra_internals import OPTUNA_GRID_GENERATOR, unresolved
from pgrun.errors import UsageError
from pgrun.store.directory import holds_work
from pgrun.store.files import write_json
from pgrun.text import for_shell, say, shown_path

RECORD, _RESULTS = ".pgrun-study.json", "optimization_results.yaml"
is_resuming = ContextVar("is_resuming", default=False)

# Typed settings that the trials depend on, but that may hold secrets, as a database's URL does.
_PRIVATE = (
    r"\+*hydra\.(job\.env_|searchpath"
    r"""|sweeper\b.*storage *[=:](?! *(null *($|[,}])|['"]?sqlite:)))"""
)


@contextlib.contextmanager
def repeatable(config: DictConfig, root: Path, is_continuing: bool) -> Iterator[None]:
    """Within the block, a study asks for the same trials each time. Other sweeps do so anyway."""
    sweeper = config.hydra.sweeper
    if "Optuna" not in sweeper._target_:
        yield
        return
    # Without a name, Optuna starts a new study in the storage each time.
    is_stored = bool(sweeper.storage and sweeper.study_name)
    if is_stored and is_continuing:
        raise UsageError(
            "A study with hydra.sweeper.storage and study_name cannot continue in place. Choose "
            "another output_dir to add trials to it, or finish its started runs: "
            f"pgrun resume {for_shell(shown_path(root))}"
        )
    # Commands that share a stored study must not all ask for the same trials.
    with contextlib.nullcontext() if is_stored else _seeded(sweeper.sampler, root):
        if not is_continuing:
            write_json(root / RECORD, None if is_stored else _command(config))
        try:
            yield
        finally:
            if not holds_work(root):
                (root / RECORD).unlink(missing_ok=True)


def _seeded(sampler: DictConfig, root: Path) -> contextlib.AbstractContextManager[object]:
    if sampler._target_.endswith(".GridSampler"):
        from unittest.mock import patch

        # Optuna 2's takes no seed, and draws from the global generator, as users' code may.
        return patch(OPTUNA_GRID_GENERATOR, random.Random(0))
    if "seed" in sampler and sampler.seed is None:
        sampler.seed = zlib.crc32(os.fsencode(root))  # a requeued job finds the same
    return contextlib.nullcontext()


def _command(config: DictConfig) -> list[str] | None:
    """Without the launcher, which `resume` chooses anew. None if it cannot be saved."""
    hydra = config.hydra
    typed = unresolved(hydra.overrides, "hydra")
    if any(re.match(_PRIVATE, argument) for argument in typed):
        return None
    arguments = ["-m", *config_options(config), *unresolved(hydra.overrides, "task")]
    arguments += [a for a in typed if re.match(r"[+~]*hydra[./]sweeper\b", a)]
    if "seed" in hydra.sweeper.sampler:
        arguments.append(f"hydra.sweeper.sampler.seed={hydra.sweeper.sampler.seed}")
    return arguments


def unfinished_command(root: Path) -> list[str] | None:
    """The arguments of the study in `root`, if it has not ended and they can continue it."""
    if not (root / RECORD).exists() or (root / _RESULTS).exists():
        return None
    try:
        command = msgspec.json.decode((root / RECORD).read_bytes(), type=list[str] | None)
    except msgspec.DecodeError as error:
        raise UsageError(f"{root / RECORD} is damaged: {error}. Delete it.") from None
    if command is None:
        say(
            "This finishes only the trials that have started. For more, run the study's command with "
            "another output_dir."
        )
    return command
