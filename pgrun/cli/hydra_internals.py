"""Every private name of Hydra and OmegaConf that pgrun uses: the file to check on an upgrade.

Every Hydra program imports this by way of hydra_plugins/, so it imports nothing but Hydra.
"""

from typing import Any

from hydra._internal.callbacks import Callbacks
from hydra._internal.config_loader_impl import ConfigLoaderImpl
from hydra._internal.core_plugins import basic_sweeper, file_config_source
from hydra._internal.utils import create_config_search_path
from hydra.core.singleton import Singleton
from hydra.plugins.config_source import ConfigSource
from omegaconf import OmegaConf

# Modules, not their classes, which Hydra defines anew whenever it looks for plugins.
__all__ = [
    "Callbacks", "ConfigLoaderImpl", "basic_sweeper", "create_config_search_path",
    "file_config_source",
]  # fmt: skip

with_yaml_suffix, read_header = ConfigSource._normalize_file_name, ConfigSource._get_header_dict


def singletons() -> dict[type, Any]:
    return Singleton._instances


def unresolved(config: Any, key: Any) -> Any:
    """The value as it was written, with its interpolations."""
    node = config._get_node(key)
    return OmegaConf.to_container(node) if OmegaConf.is_config(node) else node._value()


def value_or_error(job_return: Any) -> Any:
    return getattr(job_return, "_return_value", None)
