"""What Hydra would compose for each job of a sweep, a hundred times sooner.

Hydra composes once for each choice of groups. The varied plain values go in afterwards.
"""

import copy
import dataclasses
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from hydra.core.override_parser.types import Override
from omegaconf import DictConfig, OmegaConf

from pgrun.config.compose import Composer, Tree, job_environment, literal, task_tree, written_tree
from pgrun.config.hydra_internals import get_overrides_dirname, unresolved
from pgrun.config.hydra_settings import refuse_swept
from pgrun.config.schema import flat_items


@dataclasses.dataclass(frozen=True)
class SweptJob:
    arguments: Sequence[str]
    number: int
    folder: Path


@dataclasses.dataclass(frozen=True)
class _Base:
    """What the jobs with one choice of groups share."""

    config: DictConfig
    tree: Tree
    env_set: dict[str, str]
    text: str  # of the tree and env_set, to search for interpolations


class JobConfigs:
    def __init__(self, composer: Composer, sweep: DictConfig, varied: Sequence[str]) -> None:
        self._composer, self._sweep, self._varied = composer, sweep, varied
        self._given = composer.hydra_settings
        # The id decides which files are composed.
        self._may_be_plain = {key for key in varied if key != "env.id"}
        self._bases: dict[tuple[str, ...], _Base] = {}

    def resolve(self, job: SweptJob) -> tuple[Tree, dict[str, str]]:
        """The job's settings, and its environment variables."""
        base, plain = self._base(job.arguments)
        if "${" in (text := base.text + "".join(job.arguments)):
            if "runtime.output_dir" in text:  # an environment may write there as soon as it is made
                job.folder.mkdir(exist_ok=True)
            config = self.config(job)
            return task_tree(config, _with_values(base.tree, plain)), job_environment(config)
        return _with_values(base.tree, plain), base.env_set

    def varied(self, job: SweptJob, tree: Tree) -> dict[str, Any]:
        """The job's value for each varied key. `tree` holds its resolved settings."""
        typed = {
            o.get_key_element().lstrip("+"): o for o in map(self._composer.parse, job.arguments)
        }
        values = {key: typed[key].value() for key in self._varied if key in typed}
        return {
            key: dict(flat_items(tree)).get(key, value) if "${" in repr(value) else value
            for key, value in values.items()
        }

    def config(self, job: SweptJob) -> DictConfig:
        """The job's whole config, which the next call may overwrite."""
        base, plain = self._base(job.arguments)
        config, hydra = base.config, base.config.hydra
        for override in plain:
            OmegaConf.update(config, override.key_or_group, override.value())
        OmegaConf.copy_cache(self._sweep, config)
        hydra.overrides.task = list(job.arguments)
        hydra.job.num = hydra.job.id = job.number
        hydra.job.override_dirname = get_overrides_dirname(
            list(map(self._composer.parse, job.arguments)), **hydra.job.config.override_dirname
        )
        hydra.runtime.output_dir = literal(job.folder)
        return config

    def _base(self, arguments: Sequence[str]) -> tuple[_Base, list[Override]]:
        overrides = [self._composer.parse(argument) for argument in arguments]
        keys = [override.key_or_group for override in overrides]
        plain = {
            argument: override
            for argument, override in zip(arguments, overrides, strict=True)
            if override.key_or_group in self._may_be_plain and self._is_plain(override, keys)
        }
        shared = tuple(plain[a].key_or_group if a in plain else a for a in arguments)
        if shared not in self._bases:
            base = self._compose(arguments)
            # Only now is it known which keys are groups, since hydra.searchpath can add some,
            # and which lie behind an interpolation.
            not_plain = {
                key
                for key in (override.key_or_group for override in plain.values())
                if key in base.config.hydra.runtime.choices or not _is_independent(base.tree, key)
            }
            if not_plain:
                self._may_be_plain -= not_plain
                return self._base(arguments)
            self._bases[shared] = base
        return self._bases[shared], list(plain.values())

    def _compose(self, arguments: Sequence[str]) -> _Base:
        for_hydra = unresolved(self._sweep.hydra.overrides, "hydra")
        config = self._composer.compose([*for_hydra, *arguments])
        refuse_swept(self._composer.hydra_settings, self._given)
        tree, env_set = written_tree(config), unresolved(config.hydra.job, "env_set")
        return _Base(config, tree, env_set, repr((tree, env_set)))

    def _is_plain(self, override: Override, keys: list[str]) -> bool:
        key, is_group = override.key_or_group, self._composer.is_group
        overlaps = any(
            (key.startswith(f"{other}.") and not is_group(other)) or other.startswith(f"{key}.")
            for other in keys
        )
        is_scalar = isinstance(override.value(), int | float | str | None)
        is_dotted = all(map(str.isidentifier, key.split(".")))
        return is_scalar and is_dotted and not (override.is_delete() or is_group(key) or overlaps)


def _is_independent(tree: Tree, key: str) -> bool:
    """Whether changing `key` leaves the rest of the composition as it is."""
    node = tree
    for parent in key.split(".")[:-1]:
        if not isinstance(node := node.get(parent, ""), dict):
            return False
    env = tree.get("env")
    return not (isinstance(env, dict) and "${" in str(env.get("id")))


def _with_values(base: Tree, overrides: Sequence[Override]) -> Tree:
    tree = dict(base)
    for override in overrides:
        *parents, leaf = override.key_or_group.split(".")
        node = tree
        for parent in parents:
            node[parent] = copy.copy(node[parent])
            node = node[parent]
        node[leaf] = override.value()
    return tree
