"""Lay out: claim the directory that a command writes to, and give its runs their places in it."""

import contextlib
import dataclasses
import os
import re
from collections.abc import Sequence
from pathlib import Path

from pgrun.config.compose import Composer, resolving
from pgrun.config.hydra_internals import unresolved
from pgrun.envs.catalogue import EnvCatalogue
from pgrun.messages import UsageError
from pgrun.runner.progress import resume_command
from pgrun.runner.resume import checked_for_resume
from pgrun.store import directory
from pgrun.store.directory import COMMAND_LOCK, holding
from pgrun.store.files import write_whole
from pgrun.store.run import COMMAND, CONFIG, STUDY, Run, read_run, run_paths
from pgrun.system.processes import with_variables
from pgrun.text import for_shell, shown_path, typed_path

_DEFAULT = "outputs/${now:%Y-%m-%d}/${now:%H-%M-%S}"


class Destination(contextlib.ExitStack):
    """Holds the directory's lock for the length of the block.

    A directory that holds runs is refused, unless Slurm has requeued the command or `may_continue`.
    """

    def __init__(self, composer: Composer, may_continue: bool = False) -> None:
        super().__init__()
        config = composer.config
        section = config.hydra.sweep if composer.is_sweep else config.hydra.run
        with resolving(config):
            node, key = (section, "dir") if config.output_dir is None else (config, "output_dir")
            chosen, written = node[key], str(unresolved(node, key))
        for name in (axis.key for axis in composer.axes):
            if name == "output_dir" or re.search(
                rf"(\$\{{|choices\.){re.escape(name)}[.}}]", written
            ):
                raise UsageError(
                    f"A sweep has one directory, which cannot depend on {name}. "
                    "Give one output_dir, and pgrun names a folder in it for each job."
                )
        self._composer, self._is_default = composer, written == _DEFAULT
        self._may_continue = may_continue or int(os.environ.get("SLURM_RESTART_COUNT") or 0) > 0
        self.root = typed_path(str(chosen)).resolve()
        self.is_continuing = self._is_used = False

    def __enter__(self) -> "Destination":
        with contextlib.ExitStack() as stack:
            missing = [folder for folder in (self.root, *self.root.parents) if not folder.exists()]
            if self._is_default:
                self.root = directory.new_directory(self.root)
                missing = [self.root, *missing[1:]]
            stack.callback(self._remove_if_unused, missing)
            stack.enter_context(holding(self.root))
            self.is_continuing = directory.holds_work(self.root)
            if self.is_continuing and not self._may_continue:
                raise self._occupied()
            directory.finish_laying_out(self.root)
            self.push(stack.pop_all())
        return self

    def _remove_if_unused(self, made: Sequence[Path]) -> None:
        """A command that was refused leaves no empty directory behind."""
        if self._is_used or not made:
            return
        with contextlib.suppress(OSError):
            (self.root / STUDY).unlink(missing_ok=True)
            for folder in filter(Path.is_dir, self.root.iterdir()):
                folder.rmdir()
            if os.listdir(self.root) in ([], [COMMAND_LOCK]):
                (self.root / COMMAND_LOCK).unlink(missing_ok=True)
            for folder in made:
                folder.rmdir()

    def _occupied(self) -> UsageError:
        folder = for_shell(shown_path(self.root))
        if self._may_continue:
            return UsageError(
                f"{folder} already holds a run with other settings. Undo any change to the command "
                "or its config files, or choose another output_dir."
            )
        again = resume_command(self.root, list(map(read_run, run_paths(self.root))))
        return UsageError(
            f"{folder} already holds a run, or files that a run would replace. "
            f"Choose another output_dir, or continue it: {again}"
        )

    def lay_out(self, runs: Sequence[Run], envs: EnvCatalogue) -> list[Run]:
        """A command that continues finds its runs there, until a tuner gets to batches that are new."""
        if self.is_continuing:
            runs = [self._as_found(run, envs) for run in runs]
        directory.lay_out(self.root, runs)
        if not self._is_used:
            write_whole(self.root / COMMAND, os.fsencode(self._command()))
        self._is_used = True
        return list(runs)

    def _as_found(self, run: Run, envs: EnvCatalogue) -> Run:
        is_there = (run.path / CONFIG).exists()
        if self._is_used and not is_there:
            return run
        if not is_there or (found := read_run(run.path)).settings.differences(run.settings):
            raise self._occupied()
        run = dataclasses.replace(run, record=found.record)
        with with_variables(run.variables):
            return run if run.is_finished else checked_for_resume(run, envs)

    def _command(self) -> str:
        """For a report's page. Hydra's own values may be secrets, and output_dir is taken now."""
        shown = [
            override.text
            for override in self._composer.command.overrides
            if not re.match(r"output_dir$|hydra\.(?!sweeper\.params)", override.key)
        ]
        return for_shell("pgrun", *self._composer.command.options(shown_path), *shown)
