"""Each of Hydra's own settings is honoured or refused. docs/sweeps.md lists them."""

import re
from collections.abc import Collection, Iterable, Sequence
from typing import Any

from hydra.core.utils import configure_log
from hydra.types import RunMode
from omegaconf import DictConfig, OmegaConf

from pgrun.config.command import Override
from pgrun.config.hydra_internals import ConfigFile, unresolved
from pgrun.config.trees import leaves
from pgrun.messages import UsageError, advice

# What every command starts from.
_STANDARD_FILES = re.compile(
    r"hydra/(config|(\w+/)?pgrun|job_logging/none|(?!job_logging)\w+/default)"
)
_LOGGING = ("verbose", "hydra_logging", "job_logging")
_SUPPORTED = (
    "mode", "searchpath", "run.dir", "sweep.dir", "sweep.subdir", "launcher", "sweeper", "callbacks",
    "output_subdir", "job.name", "job.chdir", "job.config", "job.env_set", "job.env_copy", *_LOGGING,
)  # fmt: skip
# A key, the values that say what pgrun does anyway, and what to do instead.
_FIXED = [
    (
        "job.chdir",
        (None, False),
        "Give your code ${hydra:runtime.output_dir} in a setting instead.",
    ),
    ("output_subdir", (None,), "Remove it: each run's config.yaml holds its settings."),
    ("sweep.subdir", (".",), "Remove it: pgrun names each run by its settings and seed."),
]


def given_settings(files: Sequence[ConfigFile], overrides: Iterable[Override]) -> dict[str, Any]:
    """What the user's files and arguments say to Hydra, under dotted keys without `hydra.`."""
    given: dict[str, Any] = {}
    for file in files:
        if _STANDARD_FILES.fullmatch(file.path):
            continue
        if file.package.partition(".")[0] == "hydra":
            given |= leaves(file.package, OmegaConf.to_container(file.content))
        elif not file.package and "hydra" in file.content:
            given |= leaves("hydra", unresolved(file.content, "hydra"))
    for override in overrides:
        given |= leaves(override.key, override.value)
    return {key.removeprefix("hydra."): v for key, v in given.items() if key.startswith("hydra.")}


def _within(keys: Iterable[str], sections: Sequence[str]) -> list[str]:
    return [key for key in keys if any(f"{key}.".startswith(f"{s}.") for s in sections)]


def refuse_unsupported(config: DictConfig, given: Iterable[str]) -> None:
    for key, allowed, fix in _FIXED:
        section, _, leaf = f"hydra.{key}".rpartition(".")
        node = OmegaConf.select(config, section)
        if leaf not in node.keys() or unresolved(node, leaf) not in allowed:  # noqa: SIM118
            raise UsageError(f"pgrun does not support hydra.{key}. {fix}")
    for key in given:
        if not _within([key], _SUPPORTED):
            raise UsageError(f"hydra.{key} would have no effect in pgrun. Remove it.")


def refuse_in_other_mode(
    config: DictConfig, given: Iterable[str], typed: Collection[str], is_sweep: bool
) -> None:
    if is_sweep and config.hydra.mode == RunMode.RUN:
        raise UsageError("-m contradicts hydra.mode=RUN. Remove one of them.")
    if not is_sweep and _within(given, ("launcher", "sweeper")):
        raise UsageError(
            f"Launchers and sweepers work only in a sweep. {advice('Add -m.', 'Pass sweep= too.')}"
        )
    # A file may well name both directories, to serve both kinds of command.
    used, unused = ("sweep", "run") if is_sweep else ("run", "sweep")
    if f"hydra.{unused}.dir" in typed and f"hydra.{used}.dir" not in typed:
        raise UsageError(
            f"hydra.{unused}.dir has no effect {'with' if is_sweep else 'without'} -m. "
            "Use output_dir."
        )


def refuse_swept(given_to_job: dict[str, Any], given_to_sweep: dict[str, Any]) -> None:
    for key in given_to_job | given_to_sweep:
        is_shared = not _within([key], ("job", "mode"))
        if is_shared and given_to_sweep.get(key) != given_to_job.get(key):
            raise UsageError(
                f"A swept file sets hydra.{key}, which applies to the whole sweep. "
                "Set it on the command line instead."
            )


def start_logging(config: DictConfig, given: Iterable[str]) -> None:
    """Only on request, since it replaces a Python caller's own logging."""
    if _within(given, _LOGGING):
        for section in (config.hydra.hydra_logging, config.hydra.job_logging):
            configure_log(section, config.hydra.verbose)
