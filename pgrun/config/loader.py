"""Hydra's loader, with the two rules that make what is typed beat a recipe.

Every launcher composes its jobs with this loader, so the rules hold wherever a job runs.
"""

from typing import Any

from hydra.core.config_search_path import ConfigSearchPath
from hydra.types import RunMode
from omegaconf import DictConfig, OmegaConf

from pgrun.config.hydra_internals import ConfigFile, EditingLoader, unresolved

_ANY_ENV = "gym"


class Loader(EditingLoader):
    """A typed group replaces what other files say about that group, where Hydra would merge them.
    An `env.id` given without `env=` brings that environment's recipe, and none of another's settings.
    """

    def __init__(self, search_path: ConfigSearchPath) -> None:
        super().__init__(search_path)
        self.files: list[ConfigFile] = []  # those of the latest composition
        self._typed: set[str] = set()
        self._own_id: str | None = None

    def load_configuration(
        self,
        config_name: str | None,
        overrides: list[str],
        run_mode: RunMode,
        *more: Any,
        **named: Any,
    ) -> DictConfig:
        pairs = (override.partition("=") for override in overrides)
        self._typed = {key for key, _, value in pairs if not value.startswith("{")}
        self._own_id = None
        config = super().load_configuration(config_name, overrides, run_mode, *more, **named)
        if "env" in self._typed or not (own_id := self._id_if_changed(config)):
            return config

        self._own_id = own_id
        name = self._env_name(OmegaConf.select(config, "env.id", throw_on_resolution_failure=False))
        dirname = unresolved(config.hydra.job, "override_dirname")
        with_env = [f"env={name}", *overrides]
        config = super().load_configuration(config_name, with_env, run_mode, *more, **named)
        # A sweeper would take the added choice for a typed one.
        del config.hydra.overrides.task[0]
        config.hydra.job.override_dirname = dirname
        return config

    def load_sweep_config(
        self, master_config: DictConfig, sweep_overrides: list[str]
    ) -> DictConfig:
        """Other launchers read env_set in a copy that is cut off from the job's settings, where
        `${lr}` would fail. By way of the `hydra` resolver, they read it in place."""
        config = super().load_sweep_config(master_config, sweep_overrides)
        written = unresolved(config.hydra.job, "env_set")
        OmegaConf.update(config, "hydra.job.env_written", written, force_add=True)
        config.hydra.job.env_set = {name: f"${{hydra:job.env_written.{name}}}" for name in written}
        return config

    def edit(self, files: list[ConfigFile]) -> None:
        self.files = files
        chosen = {key for key in self._typed if any(file.is_in(key) for file in files)}
        typed_groups = {key.lstrip("+") for key in self._typed} - {"experiment"}
        for group in chosen - {"experiment"}:
            for file in _changing(files, group):
                # A tuned recipe is that environment's own.
                is_tuned = group == "env" and file.is_in("experiment/tuned")
                is_own = is_tuned and "experiment" not in self._typed
                if not is_own and not any(map(file.is_in, typed_groups)):
                    del file.content[group]
        if self._own_id:
            for file in _changing(files, "env"):
                if _env_id(file) != self._own_id and (_env_id(file) or "env" in file.picks):
                    del file.content["env"]
            for file in files:
                if file.package == "env" and file.path != f"env/{_ANY_ENV}":
                    file.content.clear()  # it was chosen only for the sake of its recipe

    def _id_if_changed(self, config: DictConfig) -> str | None:
        """`env.id`, if it is not the environment that the files were written for."""
        written_for: list[Any] = []
        for file in self.files:
            if file.is_in("env") or ("env" in file.picks and _env_id(file)):
                written_for = [_env_id(file)] if _env_id(file) else written_for or [None]
            elif written_for:
                written_for.append(_env_id(file))
        if (
            not written_for
            or not isinstance(config.get("env"), DictConfig)
            or "id" not in config.env
        ):
            return None
        final = unresolved(config.env, "id")
        return final if any(other not in (None, final) for other in written_for) else None

    def _env_name(self, env_id: str | None) -> str:
        """Of the files in env/ with that id, the one that says least besides."""
        sizes = {}
        for name in self.get_group_options("env"):
            content = self.read(f"env/{name}")
            if env_id and "id" in content and unresolved(content, "id") == env_id:
                sizes[name] = len(content)
        return min(sizes, key=sizes.__getitem__, default=_ANY_ENV)


def _changing(files: list[ConfigFile], group: str) -> list[ConfigFile]:
    """The files with a section for `group`, bar the first, which gives its defaults."""
    return [file for file in files if not file.package and group in file.content][1:]


def _env_id(file: ConfigFile) -> Any:
    if file.package == "env":
        section = OmegaConf.to_container(file.content)
    else:
        section = not file.package and "env" in file.content and unresolved(file.content, "env")
    return section.get("id") if isinstance(section, dict) else None
