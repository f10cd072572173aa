"""Every private name of Hydra and OmegaConf that pgrun uses: the file to check on an upgrade.

Every Hydra program imports this by way of hydra_plugins/, so it imports nothing but Hydra.
"""

import dataclasses
from typing import Any

from hydra._internal.callbacks import Callbacks
from hydra._internal.config_loader_impl import ConfigLoaderImpl
from hydra._internal.core_plugins import file_config_source
from hydra._internal.utils import create_config_search_path
from hydra.core.override_parser.types import Override
from hydra.core.singleton import Singleton
from hydra.plugins.config_source import ConfigSource
from omegaconf import DictConfig, OmegaConf

# A module, not its class, which Hydra defines anew whenever it looks for plugins.
__all__ = ["Callbacks", "ConfigLoaderImpl", "create_config_search_path", "file_config_source"]

with_yaml_suffix, read_header = ConfigSource._normalize_file_name, ConfigSource._get_header_dict


@dataclasses.dataclass(frozen=True)
class ConfigFile:
    path: str
    package: str  # where its keys go; empty for the top level
    content: DictConfig
    picks: list[str]  # the groups whose choice it overrides

    def is_in(self, group: str) -> bool:
        return self.path.startswith(f"{group}/")


class EditingLoader(ConfigLoaderImpl):
    def __init__(self, search_path: Any) -> None:
        super().__init__(search_path)
        self._sources = self.repository  # with hydra.searchpath's, once anything is composed

    def edit(self, files: list[ConfigFile]) -> None:
        """Change the files' contents in place, just before they are merged in this order."""

    def read(self, path: str) -> Any:
        loaded = self._sources.load_config(path)
        assert loaded
        return loaded.config

    def has_group(self, name: str) -> bool:
        return self._sources.group_exists(name)

    def _compose_config_from_defaults_list(self, defaults: Any, repo: Any) -> DictConfig:
        self._sources, files = repo.delegate, []
        for default in defaults:
            loaded = repo.load_config(default.config_path)  # cached, for this composition only
            picks = [d.group.lstrip("/") for d in loaded.defaults_list or () if d.is_override()]
            if isinstance(loaded.config, DictConfig):
                files.append(ConfigFile(default.config_path, default.package, loaded.config, picks))
        self.edit(files)
        return super()._compose_config_from_defaults_list(defaults, repo)


def singletons() -> dict[type, Any]:
    return Singleton._instances


def unresolved(config: Any, key: Any) -> Any:
    """The value as it was written, with its interpolations."""
    node = config._get_node(key)
    return OmegaConf.to_container(node) if OmegaConf.is_config(node) else node._value()


def without_quotes(element: Any) -> tuple[Any, str]:
    """One of a sweep's elements as a Python value, and as Hydra spells it."""
    return Override._convert_value(element), Override._get_value_element_as_str(element)


def value_or_error(job_return: Any) -> Any:
    return getattr(job_return, "_return_value", None)
