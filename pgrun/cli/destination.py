"""Where a training command writes, and making sure that it overwrites nothing."""

import contextlib
import os
import re
from collections.abc import Sequence
from pathlib import Path

from omegaconf import DictConfig

from pgrun.config.compose import config_options, resolving
from pgrun.config.hydra_internals import unresolved
from pgrun.errors import UsageError
from pgrun.runner import study
from pgrun.store import directory
from pgrun.store.run import CONFIG, Run, differing_keys, read_run
from pgrun.text import for_shell, shown_path, typed_path

_DEFAULT = "outputs/${now:%Y-%m-%d}/${now:%H-%M-%S}"


def _arguments_of(config: DictConfig, is_sweep: bool) -> list[str]:
    """Without Hydra's own values, which may be secrets, as in hydra.job.env_set."""
    hydra, arguments = config.hydra, ["-m"] * is_sweep + config_options(config, shown_path)
    choices = [
        a
        for a in unresolved(hydra.overrides, "hydra")
        if re.match(r"\+*hydra(/|\.sweeper\.params)", a)
    ]
    return arguments + choices + unresolved(hydra.overrides, "task")


class Destination(contextlib.ExitStack):
    """Holds the directory's lock for the length of the block."""

    def __init__(self, config: DictConfig, is_sweep: bool, varied: Sequence[str] = ()) -> None:
        super().__init__()
        hydras = config.hydra.sweep if is_sweep else config.hydra.run
        with resolving(config):
            node, key = (hydras, "dir") if config.output_dir is None else (config, "output_dir")
            chosen, written = node[key], str(unresolved(node, key))
        for name in varied:
            if name == "output_dir" or re.search(
                rf"(\$\{{|choices\.){re.escape(name)}[.}}]", written
            ):
                raise UsageError(
                    f"A sweep has one directory, which cannot depend on {name}. "
                    "Give one output_dir, and pgrun names a folder in it for each job."
                )
        self._config, self._is_sweep = config, is_sweep
        self._arguments = _arguments_of(config, is_sweep)
        self._is_default = written == _DEFAULT
        self.root = typed_path(str(chosen)).resolve()
        self._requeued = self._is_used = False

    def __enter__(self) -> "Destination":
        super().__enter__()
        if self._is_default:
            self.root = directory.new_directory(self.root)
        if not self.root.exists() or self._is_default:
            self.callback(self._remove_if_unused)
        self.enter_context(directory.holding(self.root))
        if directory.holds_work(self.root):
            restarts = int(os.environ.get("SLURM_RESTART_COUNT") or 0)
            self._requeued = restarts > 0 or study.is_resuming.get()
            if not self._requeued:
                self.close()
                raise self._occupied()
            directory.finish_laying_out(self.root)
        if self._is_sweep:
            try:
                self.enter_context(study.repeatable(self._config, self.root, self._requeued))
            except UsageError:
                self.close()
                raise
        return self

    def _occupied(self) -> UsageError:
        path = for_shell(shown_path(self.root))
        if study.is_resuming.get():
            return UsageError(
                f"The study's command no longer gives the trials in {path}. Undo any change to "
                f"their settings, or delete {study.RECORD} there to finish only the started trials."
            )
        return UsageError(
            f"{path} already holds a run, or files that a run would replace. "
            f"Choose another output_dir, or continue it: pgrun resume {path}"
        )

    def _remove_if_unused(self) -> None:
        """A command that was refused leaves no empty directory behind."""
        if self._is_used:
            return
        with contextlib.suppress(OSError):
            for folder in filter(Path.is_dir, self.root.iterdir()):
                folder.rmdir()
            if os.listdir(self.root) in ([], [directory.COMMAND_LOCK]):
                (self.root / directory.COMMAND_LOCK).unlink(missing_ok=True)
                self.root.rmdir()

    def accept(self, runs: Sequence[Run]) -> None:
        """Give the runs their directories. A job that Slurm has requeued finds them there.

        A tuner calls this for each batch, and after a requeue goes on to batches that are new.
        """
        if not self._requeued:
            directory.lay_out(self.root, runs)
            directory.record_command(self.root, self._arguments)
            self._is_used = True
            return
        new = []
        for run in runs:
            is_there = (run.path / CONFIG).exists()
            if not is_there and self._is_used:
                new.append(run)
            elif not is_there or differing_keys(read_run(run.path).settings, run.settings):
                raise self._occupied()
        directory.lay_out(self.root, new)
        self._is_used = True
