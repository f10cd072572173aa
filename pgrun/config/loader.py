"""Hydra's loader, with the two rules that make what is typed beat a recipe.

1. A typed group replaces what other files say about that group, where Hydra would merge them.
2. An `env.id` given without `env=` brings that environment's recipe, and none of another's settings.

Hydra composes the files once for each choice of groups. Plain values are applied afterwards.
"""

import copy
import dataclasses
from collections.abc import Collection, Sequence
from importlib import resources
from pathlib import Path
from typing import Any

from hydra.core.config_search_path import ConfigSearchPath
from hydra.types import RunMode
from omegaconf import DictConfig, OmegaConf, open_dict

from pgrun.config.command import Override, applied
from pgrun.config.hydra_internals import ConfigFile, EditingLoader, unresolved
from pgrun.config.hydra_settings import given_settings, refuse_unsupported
from pgrun.config.trees import Tree
from pgrun.messages import UsageError, notify, option

BUILT_IN = Path(str(resources.files("pgrun.conf")))
_ANY_ENV = "gym"


@dataclasses.dataclass
class Composition:
    """The files that one choice of groups selects."""

    config: DictConfig
    files: list[ConfigFile]
    hydra_settings: dict[str, Any]  # what they and the overrides tell Hydra
    discarded: list[str]  # the keys that a rule took out of them
    _spare: DictConfig | None = None

    def __post_init__(self) -> None:
        config = self.config
        self.tree: Tree = {str(key): unresolved(config, key) for key in config if key != "hydra"}
        self.variables = {k: str(v) for k, v in unresolved(config.hydra.job, "env_set").items()}

    def filled_with(self, tree: Tree) -> DictConfig:
        with open_dict(self.config):
            self.config.update({k: v for k, v in tree.items() if v is not self.tree.get(k)})
        return self.config

    def copy_with(self, tree: Tree) -> DictConfig:
        """A config with other settings, for their interpolations. The next call overwrites it."""
        self._spare = self._spare or copy.deepcopy(self.config)
        with open_dict(self._spare):
            self._spare.update(tree)
        return self._spare

    def resolved_id(self, tree: Tree) -> Any:
        if "${" not in str(_id_in(tree)):
            return _id_in(tree)
        return OmegaConf.select(self.copy_with(tree), "env.id", throw_on_resolution_failure=False)


class Loader(EditingLoader):
    def __init__(self, search_path: ConfigSearchPath, config_name: str) -> None:
        super().__init__(search_path)
        self._config_name = config_name
        self._compositions: dict[str, Composition] = {}
        self._groups: dict[str, bool] = {}

    def needs_hydra(self, override: Override) -> bool:
        """Whether it selects a group's file, or is Hydra's own: then only Hydra can apply it."""
        if (key := override.key.partition("@")[0]) not in self._groups:
            self._groups[key] = self.has_group(key)
        return override.is_hydras or (self._groups[key] and not isinstance(override.value, dict))

    def compose(self, overrides: Sequence[Override]) -> tuple[Composition, Tree]:
        """The files for one job, and its settings as they were written."""
        choices = list({o.key: o for o in overrides if self.needs_hydra(o)}.values())
        groups = {choice.key for choice in choices if not choice.prefix} - {"experiment"}
        composition = self._load(choices, groups)
        values = [override for override in overrides if not self.needs_hydra(override)]
        if any(o.key not in {c.key for c in choices} for o in overrides if self.needs_hydra(o)):
            return self.compose(overrides)  # `_load` has found a further group

        tree, as_typed = applied(composition.tree, values), composition
        if "env" not in groups and _is_for_another(composition.files, _id_in(tree)):
            own = Override.of("env", self._env_name(composition.resolved_id(tree)))
            composition = self._load([own, *choices], groups, own_id=_id_in(tree))
        elif "env" in groups and self._is_recipes_own(composition, choices, _id_in(tree)):
            composition = self._load(choices, groups - {"env"})
        if composition.discarded:
            keys = ", ".join(composition.discarded)
            notify(f"Your choices replace these settings of the recipe: {keys}.")
        return composition, tree if composition is as_typed else applied(composition.tree, values)

    def _is_recipes_own(self, typed: Composition, choices: list[Override], env_id: Any) -> bool:
        """Whether `env=` only names the environment that the recipe's `env` keys were written for."""
        if not any(key.startswith("env.") for key in typed.discarded):
            return False
        recipes = self._load([choice for choice in choices if choice.key != "env"], ())
        names = (recipes.config.hydra.runtime.choices.env, self._env_name(env_id), _ANY_ENV)
        is_same = _id_in(recipes.tree) == env_id
        return is_same and typed.config.hydra.runtime.choices.env in names

    def _load(
        self, choices: Sequence[Override], groups: Collection[str], own_id: str | None = None
    ) -> Composition:
        """`groups` are those to which the first rule applies, and `own_id` is for the second."""
        texts = [choice.text for choice in choices]
        if (key := repr((texts, sorted(groups), own_id))) not in self._compositions:
            self._typed, self._replaced, self._own_id = {c.key for c in choices}, groups, own_id
            config = self.load_configuration(self._config_name, texts, RunMode.RUN)
            if "gamma" not in config or "num_seeds" not in config:
                raise UsageError(
                    f"Your {self._config_name}.yaml takes the place of pgrun's, but lacks its settings. "
                    "Give it another name, start it with `defaults: [config, _self_]`, and pass "
                    f"{option('config_name')} with that name."
                )
            refuse_unsupported(config, given := given_settings(self._files, choices))
            self._compositions[key] = Composition(config, self._files, given, self._discarded)
            self._groups.clear()  # the files' hydra.searchpath may add some
        return self._compositions[key]

    def edit(self, files: list[ConfigFile]) -> None:
        self._files, self._discarded = files, list[str]()
        for group in self._replaced:
            for file in _changing(files, group):
                # A tuned recipe is that environment's own, and other typed files are the user's.
                is_tuned = group == "env" and file.is_in("experiment/tuned")
                is_own = is_tuned and "experiment" not in self._typed
                if not is_own and not any(map(file.is_in, self._typed - {"experiment"})):
                    self._discard(file, group)
        if self._own_id:
            for file in _changing(files, "env"):
                if _env_id(file) != self._own_id and (_env_id(file) or "env" in file.picks):
                    self._discard(file, "env")
            for file in files:
                if file.package == "env" and file.path != f"env/{_ANY_ENV}":
                    file.content.clear()  # it was chosen only for the sake of its recipe

    def _discard(self, file: ConfigFile, group: str) -> None:
        section = unresolved(file.content, group)
        self._discarded += [f"{group}.{key}" for key in section if isinstance(section, dict)]
        del file.content[group]

    def _env_name(self, env_id: str | None) -> str:
        """Of the files in env/ with that id, the user's, and then the one that says least besides."""
        sizes = {}
        for name in self.get_group_options("env"):
            content = self.read(f"env/{name}")
            if env_id and "id" in content and unresolved(content, "id") == env_id:
                sizes[name] = (BUILT_IN / "env" / f"{name}.yaml").exists(), len(content)
        return min(sizes, key=sizes.__getitem__, default=_ANY_ENV)


def _is_for_another(files: list[ConfigFile], env_id: str | None) -> bool:
    """Whether the latest file to choose an environment, or any after it, names another id."""
    written_for: list[Any] = []
    for file in files:
        if file.is_in("env") or ("env" in file.picks and _env_id(file)):
            written_for = [_env_id(file)] if _env_id(file) else written_for or [None]
        elif written_for:
            written_for.append(_env_id(file))
    return bool(env_id) and any(other not in (None, env_id) for other in written_for)


def _changing(files: list[ConfigFile], group: str) -> list[ConfigFile]:
    """The files with a section for `group`, bar the first, which gives its defaults."""
    return [file for file in files if not file.package and group in file.content][1:]


def _id_in(tree: Any) -> Any:
    return tree["env"].get("id") if isinstance(tree.get("env"), dict) else None


def _env_id(file: ConfigFile) -> Any:
    if file.package == "env":
        return _id_in({"env": OmegaConf.to_container(file.content)})
    return _id_in(OmegaConf.to_container(file.content)) if not file.package else None
