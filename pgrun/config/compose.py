"""From what the user typed to checked settings, by way of Hydra's composition."""

import contextlib
import functools
import os
import re
from collections.abc import Callable, Iterator, Sequence
from importlib import resources
from pathlib import Path
from typing import Any

from hydra import version
from hydra.core.config_search_path import SearchPathQuery
from hydra.core.hydra_config import HydraConfig
from hydra.core.override_parser.overrides_parser import OverridesParser
from hydra.core.override_parser.types import Override, Quote, QuotedString
from hydra.core.utils import JobRuntime, env_override, setup_globals
from hydra.errors import HydraException, MissingConfigException, OverrideParseException
from hydra.types import RunMode
from omegaconf import DictConfig, OmegaConf
from omegaconf.errors import OmegaConfBaseException

from pgrun.cli.inherit import inherit
from pgrun.cli.options import typed_keys
from pgrun.config.hydra_internals import create_config_search_path, singletons, unresolved
from pgrun.config.hydra_settings import given_settings, refuse_unsupported
from pgrun.config.loader import Loader
from pgrun.config.schema import BATCH_SIZES, BUDGETS, Settings, parse_settings, unknown_setting
from pgrun.errors import UsageError, missing_extra, suggest
from pgrun.plugins.digests import JOB_VARIABLES
from pgrun.text import spelled, typed_path

Tree = dict[str, Any]
BUILT_IN = Path(str(resources.files("pgrun.conf")))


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


def quote_paths(arguments: Sequence[str]) -> list[str]:
    """Hydra's grammar rejects much that a path may hold: `=`, brackets, Chinese text."""
    quoted = []
    for argument in arguments:
        key, equals, value = argument.partition("=")
        is_path = equals and key in ("output_dir", "hydra.run.dir", "hydra.sweep.dir")
        if key == "init.from":  # a comma may make a sweep, or be in the name of a sweep's folder
            is_path = "," not in value or os.path.isdir(typed_path(value))
        if is_path and value != "null" and not value.startswith(("'", '"')):
            value = QuotedString(value, Quote.single).with_quotes()
        quoted.append(key + equals + value)
    return quoted


class Composer:
    def __init__(self, config_dir: str | None = None, config_name: str = "config") -> None:
        search_path = create_config_search_path(f"pgrun-built-in://{BUILT_IN}")
        if config_dir:
            folder = typed_path(config_dir)
            if not folder.is_dir():
                raise UsageError(f"--config-dir {config_dir} is not a directory.")
            # Ahead of the built-in folder, so that a user's file beats one of the same name.
            search_path.prepend(
                "user", f"pgrun-folder://{folder}", SearchPathQuery(provider="main")
            )
        self.loader, self.config_name = Loader(search_path), config_name
        self._parser = OverridesParser.create(config_loader=self.loader)
        self._parsed: dict[str, Override] = {}
        self.hydra_settings: dict[str, Any] = {}  # what the latest composition told Hydra
        self.is_group = functools.cache(self.loader.has_group)

    def parse(self, argument: str) -> Override:
        if argument not in self._parsed:
            try:
                parsed = self._parser.parse_overrides([argument])[0]
            except OverrideParseException:
                raise UsageError(
                    f"Cannot read {argument}. Settings are typed as key=value; put quotes around a "
                    "value with unusual characters, as in \"key='a b'\". See pgrun --help."
                ) from None
            self._parsed[argument] = parsed
        return self._parsed[argument]

    def compose(self, arguments: Sequence[str], mode: RunMode = RunMode.RUN) -> DictConfig:
        for override in map(self.parse, arguments):
            if mode == RunMode.RUN and override.is_sweep_override():
                raise UsageError(
                    f"{override.input_line} lists several values. To sweep them, add -m. "
                    "For a decimal, write a point (0.98); for a list, brackets ([32,32])."
                )
        with self._explaining(arguments):
            config = self.loader.load_configuration(self.config_name, list(arguments), mode)
        if "gamma" not in config or "num_seeds" not in config:
            raise UsageError(
                f"Your {self.config_name}.yaml takes the place of pgrun's, but lacks its settings. "
                "Give it another name, start it with `defaults: [config, _self_]`, and pass "
                "--config-name with that name."
            )
        self.hydra_settings = given_settings(self.loader.files, map(self.parse, arguments))
        refuse_unsupported(config, self.hydra_settings)
        return config

    @contextlib.contextmanager
    def _explaining(self, arguments: Sequence[str]) -> Iterator[None]:
        try:
            yield
        except MissingConfigException as error:
            group, _, choice = (error.missing_cfg_file or "").rpartition("/")
            raise UsageError(self._unknown_choice(group, choice)) from None
        except KeyError as error:  # Hydra's only word on a variable that it cannot copy
            raise UsageError(f"hydra.job.env_copy names {error}, which is not set.") from None
        except (ValueError, TypeError):  # Hydra's word on a group that is given null or numbers
            for override in map(self.parse, arguments):
                group, value = override.key_or_group, override.value()
                if self.loader.has_group(group) and isinstance(value, int | float | list | None):
                    raise UsageError(self._unknown_choice(group, spelled(value))) from None
            raise
        except HydraException as error:
            if match := re.search(r"Could not override '([\w.]+)'", str(error)):
                key = match[1]
                if self.is_group(key) or ".kwargs." in key or key.startswith("hydra."):
                    raise UsageError(
                        f"{key} is not in the config yet. Add it as +{key}=…"
                    ) from None
                raise UsageError(unknown_setting(Settings, key)) from None
            cause = str(error.__cause__ or "").partition("\n")[0]
            raise UsageError(" ".join(f"{error} {cause}".split())) from None

    def _unknown_choice(self, group: str, choice: str) -> str:
        if not group:
            return f"There is no {choice}.yaml. Is --config-dir right?"
        if (group == "env" and re.search(r"-v\d+$", choice)) or group.startswith("env/"):
            env_id = f"{group}/{choice}".removeprefix("env/")
            return (
                f"env takes one of pgrun's names. For a Gymnasium id, use env=gym env.id={env_id}"
            )
        options = self.loader.get_group_options(group)
        extra = group.startswith("hydra/") and re.match("ray|submitit|joblib|optuna", choice)
        if extra and not any(option.startswith(extra[0]) for option in options):
            return str(missing_extra(f"{group}={choice}", extra[0]))
        own = "" if group.startswith("hydra") else " For a file of your own, add --config-dir."
        return f"There is no {group}={choice}. {suggest(choice, options)}{own}"


def config_options(config: DictConfig, spell: Callable[[Path], str] = str) -> list[str]:
    """The --config-dir and --config-name that `config` was composed with."""
    name, options = config.hydra.job.config_name, []
    for source in config.hydra.runtime.config_sources:
        if source.provider == "user":
            options += ["--config-dir", spell(Path(source.path))]
    return options if name == "config" else [*options, "--config-name", name]


def literal(path: Path) -> str:
    """Text that OmegaConf will not take for an interpolation."""
    return str(path).replace("${", r"\${")


@contextlib.contextmanager
def resolving(config: DictConfig) -> Iterator[None]:
    """Within the block, `${hydra:…}` reads this config, and a bad interpolation is refused."""
    HydraConfig.instance().cfg = config  # type: ignore[assignment]  # set_config makes a slow copy
    try:
        yield
    except OmegaConfBaseException as error:
        raise UsageError(" ".join(str(error).split())) from None


def job_environment(config: DictConfig) -> dict[str, str]:
    with resolving(config):
        variables = {name: str(value) for name, value in config.hydra.job.env_set.items()}
    return variables | {JOB_VARIABLES: " ".join(variables)} if variables else {}


def written_tree(config: DictConfig) -> Tree:
    return {str(key): unresolved(config, key) for key in config if key != "hydra"}


def task_tree(config: DictConfig, written: Tree | None = None) -> Tree:
    """The job's settings, resolved. `written` saves time for a caller that has it already."""
    tree = dict(written or written_tree(config))
    with env_override(job_environment(config)), resolving(config):
        for key in [key for key in tree if "${" in repr(tree[key])]:
            value = config[key]
            is_section = OmegaConf.is_config(value)
            tree[key] = OmegaConf.to_container(value, resolve=True) if is_section else value
    return tree


def _one_budget_and_batch_size(tree: Tree, arguments: Sequence[str]) -> Tree:
    """Typed values replace a file's, and a file's replace the recipe's, whatever their kind."""
    typed, tree = typed_keys(arguments), dict(tree)
    for section, kinds in (("budget", BUDGETS), ("batch", BATCH_SIZES)):
        recipes = tree.pop(section, None) or {}
        if not isinstance(recipes, dict):
            raise UsageError(
                f"{section} is a section of recipe files, not a setting. Set {' or '.join(kinds)} instead."
            )
        if others := [key for key in recipes if key not in kinds]:
            raise UsageError(
                f"{section} holds only {' or '.join(kinds)}. Move {others[0]} to the top level."
            )
        given = {kind: tree[kind] for kind in kinds if tree.get(kind) is not None}
        chosen = {kind: given[kind] for kind in typed.intersection(given)} or given or recipes
        tree |= dict.fromkeys(kinds) | chosen
    return tree


def settings_of(tree: Tree, arguments: Sequence[str]) -> Settings:
    """A new run's."""
    return inherit(typed_settings(tree, arguments), arguments)


def typed_settings(tree: Tree, arguments: Sequence[str]) -> Settings:
    if isinstance(tree.get("env"), dict) and tree["env"].get("id") in (None, "???"):
        raise UsageError("env=gym needs an id, as in env=gym env.id=Taxi-v4.")
    for group in ("env", "net", "baseline"):
        if isinstance(choice := tree.get(group), str):
            raise UsageError(
                f"In a file, choose {group} in the defaults list, as `- override /{group}: {choice}`."
            )
    return parse_settings(_one_budget_and_batch_size(tree, arguments))
