"""Read config folders as pgrun's users write them."""

from pathlib import Path
from typing import Any

import yaml
from hydra.plugins.config_source import ConfigResult
from omegaconf import OmegaConf

from pgrun.config.hydra_internals import file_config_source, read_header, with_yaml_suffix
from pgrun.messages import UsageError

_TUNED, _A_RUNS = "experiment/tuned/", "# pgrun run, format"


class FolderSource(file_config_source.FileConfigSource):
    """Unlike Hydra's file source, it reads what Windows editors save, and knows that a recipe
    sets top-level keys even without a `# @package _global_` line."""

    @staticmethod
    def scheme() -> str:
        return "pgrun-folder"

    def load_config(self, config_path: str) -> ConfigResult:
        path = Path(self.path, with_yaml_suffix(config_path))
        try:
            content = path.read_bytes()
            text = content.decode(yaml.reader.Reader(content).encoding or "utf-8").lstrip("\ufeff")
            config = OmegaConf.create(_as_top_level(text) if text.startswith(_A_RUNS) else text)
        except (yaml.YAMLError, UnicodeError) as error:
            problem = " ".join(str(error).replace('in "<unicode string>",', "at").split())
            raise UsageError(f"{path} is not valid YAML in UTF-8 or UTF-16: {problem}") from None
        header = read_header(text)
        if config_path.startswith(("experiment/", "tune/")):
            header["package"] = header["package"] or "_global_"
        return ConfigResult(self.provider, f"{self.scheme()}://{self.path}", config, header)


def _as_top_level(text: str) -> dict[str, Any]:
    """A run's config.yaml holds plain values, and nothing for Hydra."""
    from pgrun.config.trees import escaped

    return {"defaults": ["hydra/pgrun", "_self_"], **escaped(yaml.safe_load(text))}


class BuiltInSource(FolderSource):
    """pgrun's own folder, where an environment without a tuned recipe gets the general one."""

    @staticmethod
    def scheme() -> str:
        return "pgrun-built-in"

    def is_config(self, config_path: str) -> bool:
        return config_path.startswith(_TUNED) or super().is_config(config_path)

    def load_config(self, config_path: str) -> ConfigResult:
        return super().load_config(
            config_path if super().is_config(config_path) else f"{_TUNED}gym"
        )
