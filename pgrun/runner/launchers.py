"""Fit Hydra's other launchers and sweepers to pgrun."""

from collections.abc import Sequence
from pathlib import Path
from typing import Any

from hydra.core.override_parser.types import Quote, QuotedString
from hydra.core.utils import JobReturn, JobStatus
from hydra.types import HydraContext, RunMode
from omegaconf import DictConfig, OmegaConf

from pgrun.cli.options import typed_keys
from pgrun.config.compose import Composer, literal
from pgrun.config.hydra_internals import Callbacks, unresolved

# For each plugin: a key, the plugin's own default, and the value that pgrun puts in its place.
_DEFAULTS: dict[str, list[tuple[str, Any, Any]]] = {
    "SlurmLauncher": [("launcher.max_num_timeout", 0, 100)],  # requeue at the time limit
    "RayLauncher": [
        ("launcher.ray.init.include_dashboard", None, False),
        # If the key is missing, the launcher adds a size. Ray refuses one when it joins a cluster,
        # which it does even without an address, after `ray start` on this machine.
        ("launcher.ray.init.object_store_memory", None, None),
    ],
    "OptunaSweeper": [
        ("sweeper.direction", "minimize", "maximize"),
        ("sweeper.max_failure_rate", 0.0, 1.0),  # a trial that diverges must not end the study
    ],
}


def plugin_name(node: DictConfig) -> str:
    return str(node._target_).rpartition(".")[2]


def prepare_launch(
    composer: Composer, config: DictConfig, arguments: Sequence[str], root: Path
) -> HydraContext:
    hydra = config.hydra
    typed = typed_keys(arguments)
    for node in (hydra.launcher, hydra.sweeper):
        for key, theirs, ours in _DEFAULTS.get(plugin_name(node), []):
            value = OmegaConf.select(hydra, key)
            if getattr(value, "name", value) == theirs and f"hydra.{key}" not in typed:
                OmegaConf.update(hydra, key, ours, force_add=True)
    # Launchers compose each job anew from these overrides, so the directory must be among them.
    quoted = QuotedString(literal(root), Quote.single).with_quotes()
    hydra.overrides.hydra.extend([f"hydra.sweep.dir={quoted}", "hydra.mode=MULTIRUN"])
    hydra.sweep.dir, hydra.mode = literal(root), RunMode.MULTIRUN
    hydra.runtime.output_dir = literal(root)
    return HydraContext(config_loader=composer.loader, callbacks=Callbacks(config))


def job_return(config: DictConfig, value: Any) -> JobReturn:
    """What Hydra hands to callbacks when a job ends. An exception means that it failed."""
    returned = JobReturn(
        overrides=unresolved(config.hydra.overrides, "task"),
        cfg=OmegaConf.masked_copy(config, [str(key) for key in config if key != "hydra"]),
        hydra_cfg=OmegaConf.masked_copy(config, "hydra"),
        working_dir=config.hydra.runtime.cwd,
        task_name=config.hydra.job.name,
        status=JobStatus.FAILED if isinstance(value, Exception) else JobStatus.COMPLETED,
    )
    returned.return_value = value
    return returned


def cores_per_job(launcher: DictConfig) -> int | None:
    """What the launcher reserves for a job. None, for all, if it runs one job at a time."""
    if plugin_name(launcher) == "BasicLauncher":
        return None
    reserved = launcher.get("cpus_per_task") or OmegaConf.select(launcher, "ray.remote.num_cpus")
    return max(int(reserved or 1), 1)
