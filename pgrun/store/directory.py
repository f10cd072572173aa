"""The directory that one command writes to: claiming it, and laying out its runs."""

import contextlib
import itertools
import os
from collections.abc import Iterable, Iterator, Sequence
from pathlib import Path
from typing import Any

import filelock
import msgspec

from pgrun.config.schema import parse_settings
from pgrun.errors import UsageError
from pgrun.store import format_1
from pgrun.store import run as names
from pgrun.store.files import leads_elsewhere, refuse_linked_folder, write_whole, writing
from pgrun.store.locks import can_lock, marking
from pgrun.store.run import Run, from_yaml, is_run, read_run, run_paths, setting_folder, to_yaml
from pgrun.text import for_shell, typed_path

# Held by the command, and by each job that another launcher runs for it, which may outlive it.
COMMAND_LOCK, JOB_LOCK = ".pgrun.lock", ".pgrun-job-{}.lock"
_PLAN, _COMMAND = ".pgrun-plan.json", ".pgrun-command"
_RUN_FILES = (names.CONFIG, names.SUMMARY, names.CHECKPOINT, names.EPISODES, names.UPDATES)
_WRITTEN = (_PLAN, *_RUN_FILES, "results.csv", "returns.png")


@contextlib.contextmanager
def holding(folder: Path, name: str = COMMAND_LOCK) -> Iterator[None]:
    """The system frees the lock when its process ends, however that happens."""
    path = folder / name
    with contextlib.ExitStack() as held:
        with writing(folder):
            folder.mkdir(parents=True, exist_ok=True)
            if leads_elsewhere(path):  # some versions of filelock empty the file they lock
                path.unlink()
            try:
                held.enter_context(
                    filelock.FileLock(path, timeout=1)
                    if can_lock(path)
                    else marking(folder / f"{name}.owner")
                )
            except filelock.Timeout:
                raise UsageError(f"{folder} is in use by a pgrun that is still running.") from None
        yield


def refuse_if_live(folder: Path) -> None:
    """Refuse if another process holds a directory above or below `folder`."""
    above = [path for parent in folder.parents for path in parent.glob(".pgrun*.lock")]
    for path in (*above, *folder.rglob(".pgrun*.lock")):
        if path != folder / COMMAND_LOCK and not leads_elsewhere(path):
            with holding(path.parent, path.name):
                pass


def new_directory(wanted: Path) -> Path:
    """Create `wanted`, or the first free name like it: two launches in one second stay apart."""
    with writing(wanted):
        wanted.parent.mkdir(parents=True, exist_ok=True)
        for attempt in itertools.count(1):
            path = wanted if attempt == 1 else wanted.with_name(f"{wanted.name}_{attempt}")
            with contextlib.suppress(FileExistsError):
                path.mkdir()
                break
    return path


def holds_work(folder: Path) -> bool:
    return any(os.path.lexists(folder / name) for name in _WRITTEN) or bool(run_paths(folder))


def lay_out(root: Path, runs: Sequence[Run]) -> None:
    """Write each run's config.yaml. A plan goes first, so that a kill halfway loses no run."""
    _refuse_others_files(root, runs)
    if len(runs) > 1:
        plan = {os.path.relpath(run.path, root): to_yaml(run.settings) for run in runs}
        write_whole(root / _PLAN, msgspec.json.encode(plan))
    for run in runs:
        run.write_config()
    if len(runs) > 1:
        (root / _PLAN).unlink()


def _refuse_others_files(root: Path, runs: Sequence[Run]) -> None:
    """A run's directory may be there already, but not as a link, or with files that are no run's."""
    if os.listdir(root) in ([], [COMMAND_LOCK]):
        return
    for run in runs:
        refuse_linked_folder(run.path)
        present = os.listdir(run.path) if run.path.is_dir() else []
        taken = [name for name in _RUN_FILES if name in present]
        if taken and not is_run(run.path, present):
            raise UsageError(
                f"{run.path / taken[0]} is not from a run, and would be replaced. "
                "Move it, or choose another output_dir."
            )


def finish_laying_out(folder: Path) -> None:
    for path in list(folder.rglob(_PLAN)):
        runs = _read_plan(path)
        _refuse_others_files(path.parent, runs)
        for run in runs:
            if (run.path / names.CONFIG).exists():
                read_run(run.path)  # which refuses another program's
            run.write_config()
        path.unlink()


def _read_plan(path: Path) -> list[Run]:
    root, runs = path.parent.resolve(), []
    try:
        plan = msgspec.json.decode(path.read_bytes(), type=dict[str, str | dict[str, Any]])
        for name, saved in plan.items():
            if not (target := (root / name).resolve()).is_relative_to(root):
                raise ValueError("it names a run outside its directory")
            settings = parse_settings(from_yaml(saved) if isinstance(saved, str) else saved)
            if not isinstance(saved, str):
                format_1.recover_kwargs(settings, target)
            runs.append(Run(target, settings))
    except (msgspec.DecodeError, ValueError) as error:
        raise UsageError(f"{path} is damaged: {error}.") from None
    return runs


def record_command(root: Path, arguments: Sequence[str]) -> None:
    """For a report's page. Without output_dir, which would refuse the command a second time."""
    arguments = [argument for argument in arguments if not argument.startswith("output_dir=")]
    write_whole(root / _COMMAND, os.fsencode(for_shell("pgrun", *arguments)))


def recorded_commands(runs: Iterable[Path]) -> list[str]:
    """The commands that trained these runs, as far as their directories say."""
    folders = dict.fromkeys(folder for run in runs for folder in _written_with(run))
    records = [folder / _COMMAND for folder in folders]
    return [
        path.read_text("utf-8", errors="replace")
        for path in records
        if path.is_file() and not path.is_symlink()
    ]


def sweep_above(run: Path) -> Path | None:
    """The directory of the command that trained this run among others, once that has ended."""
    return next((up for up in _written_with(run)[1:] if (up / "results.csv").exists()), None)


def _written_with(run: Path) -> list[Path]:
    """The directories that the run's command may have been given, the nearest first."""
    return [run] if setting_folder(run) == run else [run, *run.parents[:2]]


def existing(folder: str | os.PathLike[str]) -> Path:
    path = typed_path(folder)
    if not path.is_dir():
        raise UsageError(f"{folder} is not a directory.")
    return path.resolve()


def find_runs(folder: Path) -> list[Run]:
    if not (paths := run_paths(folder)):
        raise UsageError(f"{folder} holds no pgrun run.")
    return [read_run(path) for path in paths]
