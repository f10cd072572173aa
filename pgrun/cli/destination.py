"""Where a training command writes, and making sure that it overwrites nothing."""

import contextlib
import os
import shlex
from collections.abc import Sequence

from omegaconf import DictConfig

from pgrun.cli.hydra_internals import unresolved
from pgrun.config.schema import defining_values
from pgrun.errors import UsageError
from pgrun.store import directory
from pgrun.store.run import CONFIG, Run, read_run
from pgrun.text import shown_path, typed_path

_DEFAULT = "outputs/${now:%Y-%m-%d}/${now:%H-%M-%S}"


class Destination(contextlib.ExitStack):
    """Holds the directory's lock for the length of the block."""

    def __init__(self, config: DictConfig, is_sweep: bool) -> None:
        super().__init__()
        hydras = config.hydra.sweep if is_sweep else config.hydra.run
        chosen = config.output_dir if config.output_dir is not None else hydras.dir
        self._is_default = config.output_dir is None and unresolved(hydras, "dir") == _DEFAULT
        self.root = typed_path(str(chosen)).resolve()
        self._requeued = False

    def __enter__(self) -> "Destination":
        super().__enter__()
        if self._is_default:
            self.root = directory.new_directory(self.root)
        if not self.root.exists() or self._is_default:
            self.callback(self._remove_if_unused)
        self.enter_context(directory.holding(self.root))
        if directory.holds_work(self.root):
            self._requeued = int(os.environ.get("SLURM_RESTART_COUNT") or 0) > 0
            if not self._requeued:
                self.close()
                raise self._occupied()
            directory.finish_laying_out(self.root)
        return self

    def _occupied(self) -> UsageError:
        path = shlex.quote(shown_path(self.root))
        return UsageError(
            f"{path} already holds a run, or files that a run would replace. "
            f"Choose another output_dir, or continue it: pgrun resume {path}"
        )

    def _remove_if_unused(self) -> None:
        """A command that was refused leaves no empty directory behind."""
        with contextlib.suppress(OSError):
            if os.listdir(self.root) in ([], [directory.COMMAND_LOCK]):
                (self.root / directory.COMMAND_LOCK).unlink(missing_ok=True)
                self.root.rmdir()

    def accept(self, runs: Sequence[Run]) -> None:
        """Give the runs their directories. A job that Slurm has requeued finds them there."""
        if not self._requeued:
            directory.lay_out(self.root, runs)
            return
        for run in runs:
            is_there = (run.path / CONFIG).exists()
            if not is_there or defining_values(read_run(run.path).settings) != defining_values(
                run.settings
            ):
                raise self._occupied()
