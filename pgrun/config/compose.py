"""From a command to each job's settings, by way of Hydra's composition."""

import contextlib
import dataclasses
import itertools
import math
import os
import re
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any, NamedTuple

from hydra import version
from hydra.core.config_search_path import SearchPathQuery
from hydra.core.hydra_config import HydraConfig
from hydra.core.override_parser.types import Glob
from hydra.core.utils import JobRuntime, env_override, setup_globals
from hydra.errors import HydraException, MissingConfigException
from hydra.types import RunMode
from omegaconf import DictConfig, OmegaConf
from omegaconf.errors import OmegaConfBaseException

from pgrun.config.command import Axis, Command, Override, parse_override
from pgrun.config.hydra_internals import create_config_search_path, singletons
from pgrun.config.hydra_settings import refuse_in_other_mode, refuse_swept
from pgrun.config.loader import BUILT_IN, Composition, Loader
from pgrun.config.schema import FROM_ENV, MAX_RUNS, PLUGINS, missing_key, with_budget_and_batch
from pgrun.config.trees import Tree, Values, escaped
from pgrun.messages import UsageError, advice, environment, missing_extra, option, suggest
from pgrun.text import spelled, typed_path


@contextlib.contextmanager
def own_hydra_state() -> Iterator[None]:
    """Hydra keeps its state in singletons. Set the caller's aside, in case it uses Hydra too."""
    kinds: tuple[type, ...] = (version.VersionBase, JobRuntime, HydraConfig)
    callers = {kind: singletons().pop(kind) for kind in kinds if kind in singletons()}
    try:
        version.setbase("1.3")
        setup_globals()
        JobRuntime().set("name", "pgrun")
        yield
    finally:
        for kind in kinds:
            singletons().pop(kind, None)
        singletons().update(callers)


@contextlib.contextmanager
def resolving(config: DictConfig) -> Iterator[None]:
    """Within the block, `${hydra:…}` reads this config, and a bad interpolation is refused."""
    HydraConfig.instance().cfg = config  # type: ignore[assignment]  # set_config makes a slow copy
    try:
        yield
    except OmegaConfBaseException as error:
        raise UsageError(" ".join(str(error).split())) from None


def describe(config: DictConfig, facts: Values) -> None:
    """Tell Hydra what it would know if it had made the job, for `${hydra:…}` and callbacks."""
    for key, value in facts.items():
        OmegaConf.update(config.hydra, key, escaped(value), merge=False, force_add=True)


class Composed(NamedTuple):
    tree: Tree  # resolved, but not yet checked
    variables: dict[str, str]  # from hydra.job.env_set


class Composer:
    """`config` is the first job's. Its `hydra` section holds for the whole command."""

    def __init__(self, command: Command) -> None:
        search_path = create_config_search_path(f"pgrun-built-in://{BUILT_IN}")
        if command.config_dir:
            if not (folder := typed_path(command.config_dir)).is_dir():
                raise UsageError(f"{option('config_dir')} {command.config_dir} is not a directory.")
            # Ahead of the built-in folder, so that a user's file beats one of the same name.
            ahead = SearchPathQuery(provider="main")
            search_path.prepend("user", f"pgrun-folder://{folder}", ahead)
        self.command, self.loader = command, Loader(search_path, command.config_name)
        typed = self._expanded(command.overrides)
        first = [o.choices[0] if isinstance(o, Axis) else o for o in typed if _has_value(o)]
        composition, tree = self._compose(first)
        self.hydra_settings = composition.hydra_settings
        self.config = composition.config
        with resolving(composition.filled_with(tree)):
            describe(self.config, self._facts(command.overrides, composition))
        self._jobs: dict[int, tuple[Sequence[Override], Composition]] = {}

        hydra = self.config.hydra
        self.is_sweep = command.is_sweep or hydra.mode == RunMode.MULTIRUN
        self.is_study = not hydra.sweeper._target_.endswith(".BasicSweeper")
        params = hydra.sweeper.get("params") or {}
        in_config = [parse_override(f"{key}={value}") for key, value in params.items()]
        self.overrides = self._expanded([*in_config, *typed]) if params else typed
        self.axes = [override for override in self.overrides if isinstance(override, Axis)]

    def refuse_in_other_mode(self) -> None:
        refuse_in_other_mode(self.config, self.hydra_settings, _keys(self.overrides), self.is_sweep)
        if self.axes and not self.is_sweep:
            raise UsageError(
                f"{self.axes[0].text} lists several values. To sweep them, add -m. "
                "For a decimal, write a point (0.98); for a list, brackets ([32,32])."
            )

    def _expanded(self, overrides: Sequence[Override]) -> list[Override]:
        """With each glob's choices, and without an axis that a later value replaces."""
        latest, expanded = {override.key: override for override in overrides}, []
        for override in overrides:
            if isinstance(override, Axis) and latest[override.key] is not override:
                continue
            if isinstance(override, Axis) and override.is_hydras:
                raise UsageError(f"Hydra's own settings cannot be swept: {override.text}.")
            if isinstance(override, Axis) and isinstance(override.value, Glob):
                names = override.value.filter(self.loader.get_group_options(override.key))
                choices = [Override.of(override.key, name, override.prefix) for name in names]
                override = dataclasses.replace(override, value=None, choices=choices)
            if override.value is None and not _has_value(override):
                raise UsageError("A swept setting has no values. Check its range or glob.")
            expanded.append(override)
        return expanded

    def grid(self) -> list[list[Override]]:
        """Each job's overrides: one for each combination of the swept values."""
        if interval := next((axis for axis in self.axes if not axis.choices), None):
            raise UsageError(f"{interval.text} needs a tuner. List values, or add +tune=lr_gamma.")
        choices = [o.choices if isinstance(o, Axis) else [o] for o in self.overrides]
        if math.prod(map(len, choices)) > MAX_RUNS:
            raise UsageError(
                f"That sweep has more than {MAX_RUNS:,} jobs, which is the limit. Sweep fewer values."
            )
        return list(map(list, itertools.product(*choices)))

    def swept(self, overrides: Sequence[Override]) -> list[Override]:
        """Those of a job's overrides that the command does not fix."""
        fixed = _keys(self.overrides) - _keys(self.axes)
        return list({o.key: o for o in overrides if o.key not in fixed}.values())

    def job(self, overrides: Sequence[Override], number: int, folder: Path) -> Composed:
        composition, tree = self._compose(overrides)
        refuse_swept(composition.hydra_settings, self.hydra_settings)
        self._jobs[number], variables = (overrides, composition), composition.variables
        if "${" in (written := repr((tree, variables))):
            if "runtime.output_dir" in written and folder.parent.is_dir():
                folder.mkdir(exist_ok=True)  # an environment may write there as soon as it is made
            with resolving(self.config):
                describe(config := composition.copy_with(tree), self.facts_of_job(number, folder))
            OmegaConf.copy_cache(self.config, config)  # so that ${now:…} is the same for all
            with resolving(config):
                variables = {name: str(value) for name, value in config.hydra.job.env_set.items()}
                with env_override(variables):
                    tree = _resolved(config, tree)
        for group in ("env", "net", "baseline"):
            if isinstance(choice := tree.get(group), str):
                raise UsageError(
                    f"In a file, choose {group} in the defaults list, as `- override /{group}: {choice}`."
                )
        if isinstance(tree.get("env"), dict) and tree["env"].get("id") in (None, "???"):
            raise UsageError(f"env=gym needs an id, as in {environment('Taxi-v4')}.")
        return Composed(with_budget_and_batch(tree, _keys(overrides)), variables)

    def facts_of_job(self, number: int, folder: Path) -> Values:
        """For `describe`. Only its number and folder, if this command did not compose it."""
        facts = self._facts(*self._jobs[number]) if number in self._jobs else {}
        return facts | {"job.num": number, "job.id": number, "runtime.output_dir": str(folder)}

    def _facts(self, overrides: Sequence[Override], composition: Composition) -> Values:
        hydra, own = composition.config.hydra, [o for o in overrides if not o.is_hydras]
        naming = hydra.job.config.override_dirname
        named = sorted(o.text for o in own if o.key not in naming.exclude_keys)
        return {
            "overrides.task": [override.text for override in own],
            "job.override_dirname": naming.item_sep.join(named).replace("=", naming.kv_sep),
            "runtime.choices": dict(hydra.runtime.choices),
        }

    def _compose(self, overrides: Sequence[Override]) -> tuple[Composition, Tree]:
        for choice in filter(self.loader.needs_hydra, overrides):
            names = choice.value if isinstance(choice.value, list) else [choice.value]
            is_named = choice.prefix == "~" or all(isinstance(name, str) for name in names)
            if not (is_named or choice.is_hydras):
                raise self._unknown_choice(choice.key, spelled(choice.value))
        try:
            return self.loader.compose(overrides)
        except MissingConfigException as error:
            group, _, name = (error.missing_cfg_file or "").rpartition("/")
            raise self._unknown_choice(group, name) from None
        except KeyError as error:  # Hydra's only word on a variable that it cannot copy
            raise UsageError(f"hydra.job.env_copy names {error}, which is not set.") from None
        except (HydraException, OmegaConfBaseException, ValueError) as error:
            if match := re.search(r"Could not override '([\w.]+)'", str(error)):
                raise missing_key(match[1], may_be_added=True) from None
            cause = str(error.__cause__ or "").partition("\n")[0]
            raise UsageError(" ".join(f"{error} {cause}".split())) from None

    def _unknown_choice(self, group: str, choice: str) -> UsageError:
        if not group:
            return UsageError(f"There is no {choice}.yaml. Is {option('config_dir')} right?")
        if (group == "env" and re.search(r"-v\d+$", choice)) or group.startswith("env/"):
            fix = advice("env=gym ", "") + environment(f"{group}/{choice}".removeprefix("env/"))
            return UsageError(f"env takes one of pgrun's names. For a Gymnasium id, use {fix}")
        options = self.loader.get_group_options(group)
        extra = group.startswith("hydra/") and re.match("ray|submitit|joblib|optuna", choice)
        if extra and not any(name.startswith(extra[0]) for name in options):
            return missing_extra(f"{group}={choice}", extra[0])
        message = f"There is no {group}={choice}. {suggest(choice, options)}"
        if not group.startswith("hydra"):
            message += f" For a file of your own, add {option('config_dir')}."
        return UsageError(message)


def _has_value(override: Override) -> bool:
    return not isinstance(override, Axis) or bool(override.choices)


def _keys(overrides: Sequence[Override]) -> set[str]:
    return {override.key for override in overrides}


def _resolved(config: DictConfig, written: Tree) -> Tree:
    """Text that the process's environment gives to users' code stays unread: it may be a secret."""

    def resolve() -> Tree:
        return {key: _value(config, key) if "${" in repr(v) else v for key, v in written.items()}

    tree, names = resolve(), re.findall(r"\$\{oc\.env: *(\w+)", repr(written))
    if not (references := {name: f"${{oc.env:{name}}}" for name in names if name in os.environ}):
        return tree
    with env_override(references):
        unread = resolve()
    for name in PLUGINS:
        if isinstance(tree.get(name), dict) and tree[name].get("_target_"):
            tree[name] = _with_references(tree[name], unread[name])
    if isinstance(env := tree.get("env"), dict):
        arguments = env.keys() & {"kwargs", "wrappers"}
        tree["env"] = env | {k: _with_references(env[k], unread["env"][k]) for k in arguments}
    return tree


def _value(config: DictConfig, key: str) -> Any:
    value = config[key]
    return OmegaConf.to_container(value, resolve=True) if OmegaConf.is_config(value) else value


def _with_references(value: Any, unread: Any) -> Any:
    if isinstance(value, dict) and isinstance(unread, dict):
        own = {"_target_": value["_target_"]} if "_target_" in value else {}
        return {key: _with_references(item, unread.get(key)) for key, item in value.items()} | own
    if isinstance(value, list) and isinstance(unread, list):
        return list(map(_with_references, value, unread))
    is_from_env = isinstance(value, str) and isinstance(unread, str) and value != unread
    return {FROM_ENV: unread} if is_from_env else value
