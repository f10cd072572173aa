"""A sweep whose jobs a tuner such as Optuna proposes, batch by batch.

To continue a study, its command is run again. The tuner then asks for the same trials, and the
finished ones give their saved scores.
"""

import copy
import os
import random
import re
import zlib
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any, cast

import msgspec
from hydra.core.plugins import Plugins
from hydra.core.utils import JobReturn
from hydra.plugins.sweeper import Sweeper
from hydra.types import HydraContext
from omegaconf import OmegaConf

from pgrun.config.command import Axis, Override, parse_override
from pgrun.config.compose import Composer
from pgrun.config.hydra_internals import Callbacks
from pgrun.messages import UsageError
from pgrun.plugins.generators import globals_preserved
from pgrun.plugins.imports import open_working_directory
from pgrun.runner.launchers import job_return, jobs_of, surviving_failures
from pgrun.store.directory import holds_work
from pgrun.store.files import write_json
from pgrun.store.run import STUDY, Run
from pgrun.text import for_shell, say, shown_path

RECIPE, _RESULTS = "best.yaml", "optimization_results.yaml"  # with which tune and Optuna end
_OWN_LAUNCHER = {"_target_": "hydra_plugins.pgrun_hydra.sweep.PopulationLauncher"}
# Typed settings that the trials depend on, but that may hold secrets, as a database's URL does.
_PRIVATE = (
    r"\+*hydra\.(job\.env_|searchpath"
    r"""|sweeper\b.*storage *[=:](?! *(null *($|[,}])|['"]?sqlite:)))"""
)

TrainJobs = Callable[[Sequence[Sequence[Override]], int], list[Run]]


def run_study(composer: Composer, root: Path, is_continuing: bool, train_jobs: TrainJobs) -> None:
    sweeper = composer.config.hydra.sweeper
    # Without a name, Optuna starts a new study in the storage each time.
    is_stored = bool(sweeper.get("storage") and sweeper.get("study_name"))
    if is_stored and is_continuing:
        raise UsageError(
            "A study with hydra.sweeper.storage and study_name cannot continue in place. Choose "
            "another output_dir to add trials to it, or finish its started runs: "
            f"pgrun resume {for_shell(shown_path(root))}"
        )
    # Commands that share a stored study must not all ask for the same trials.
    sampler: Any = sweeper.get("sampler") or {}
    if not is_stored and "seed" in sampler and sampler.seed is None:
        sampler.seed = zlib.crc32(os.fsencode(root))  # a requeued job finds the same
    if sweeper.get("custom_search_space"):
        open_working_directory()
    if not is_continuing:
        write_json(root / STUDY, None if is_stored else saved_command(composer))
    try:
        with surviving_failures(root), globals_preserved():
            tuner = _tuner(composer, train_jobs)
            # Optuna 2's grid draws from here, and takes no seed.
            random.seed(None if is_stored else 0)
            tuner.sweep([o.text for o in composer.command.overrides if not o.is_hydras])
    finally:
        if not holds_work(root):
            (root / STUDY).unlink(missing_ok=True)


def _tuner(composer: Composer, train_jobs: TrainJobs) -> Sweeper:
    """Its own launcher only hands its batches back. `train_jobs` uses the real one."""
    fixed = [override for override in composer.overrides if not isinstance(override, Axis)]

    def train_batch(proposals: Sequence[Sequence[str]], first_number: int) -> list[JobReturn]:
        jobs = [fixed + composer.swept(list(map(parse_override, texts))) for texts in proposals]
        with globals_preserved():
            return list(map(job_return, jobs_of(train_jobs(jobs, first_number))))

    config = copy.deepcopy(composer.config)
    OmegaConf.update(config, "hydra.launcher", _OWN_LAUNCHER, merge=False, force_add=True)
    context = HydraContext(config_loader=composer.loader, callbacks=Callbacks())
    return Plugins.instance().instantiate_sweeper(
        hydra_context=context, task_function=cast(Any, train_batch), config=config
    )


def saved_command(composer: Composer) -> list[str] | None:
    """Without the launcher, which `resume` chooses anew. None if it cannot be saved."""
    command, sampler = composer.command, composer.config.hydra.sweeper.get("sampler") or {}
    if any(re.match(_PRIVATE, override.text) for override in command.overrides):
        return None
    kept = [o for o in command.overrides if not re.match(r"hydra[./](?!sweeper\b)", o.key)]
    seed = [f"hydra.sweeper.sampler.seed={sampler['seed']}"] if "seed" in sampler else []
    return [*command.options(str), *(override.text for override in kept), *seed]


def unfinished_command(root: Path, trust: bool) -> list[str] | None:
    """The arguments of the study in `root`, if it has not ended and they may continue it."""
    has_ended = (root / RECIPE).exists() or (root / _RESULTS).exists()
    if has_ended or not (root / STUDY).exists() or not holds_work(root):
        return None
    try:
        command = msgspec.json.decode((root / STUDY).read_bytes(), type=list[str] | None)
    except msgspec.DecodeError as error:
        raise UsageError(f"{root / STUDY} is damaged: {error}. Delete it.") from None
    if command and trust:
        return command
    more = "For more, run the study's command with another output_dir."
    if command:
        more = (
            f"For the rest, add --trust, which runs the command in {shown_path(root / STUDY)} "
            "and any code that it names."
        )
    say(f"This finishes only the trials that have started. {more}")
    return None
