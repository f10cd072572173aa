"""The directory that one command writes to: locking it, laying out its runs, and finding them again."""

import contextlib
import errno
import itertools
import os
import re
import socket
import stat
import sys
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

import filelock
import msgspec

from pgrun.config.schema import parse_settings
from pgrun.messages import UsageError, notify
from pgrun.store import run as names
from pgrun.store.checkpoint import recover_format_1
from pgrun.store.files import refuse_linked_folder, write_whole, writing
from pgrun.store.run import Record, Run, from_yaml, is_run, read_run, run_paths, to_yaml
from pgrun.text import typed_path

_PLAN = ".pgrun-plan.json"
_RUN_FILES = (
    names.CONFIG, names.SUMMARY, names.CHECKPOINT, names.EPISODES, names.UPDATES, names.RECORD,
)  # fmt: skip
# Each run's settings and record. Formats 2 and 3 had only the settings, and format 1 had them as JSON.
_Plan = dict[str, tuple[str, Record] | str | dict[str, Any]]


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
    written = (_PLAN, names.RACE, *_RUN_FILES, "results.csv", "returns.png")
    return any(os.path.lexists(folder / name) for name in written) or bool(run_paths(folder))


def lay_out(root: Path, runs: Sequence[Run]) -> None:
    """Write each run's settings and record. A plan goes first, so that a kill halfway loses no run."""
    if any(not name.startswith(".pgrun") for name in os.listdir(root)):
        _refuse_others_files(runs)
    plan = {os.path.relpath(r.path, root): (to_yaml(r.settings), r.saved_record()) for r in runs}
    write_whole(root / _PLAN, msgspec.json.encode(plan))
    for run in runs:
        run.write()
    (root / _PLAN).unlink()


def finish_laying_out(folder: Path) -> None:
    for path in list(folder.rglob(_PLAN)):
        _refuse_others_files(runs := _read_plan(path), own=names.RECORD)
        for run in runs:
            if (run.path / names.CONFIG).exists():
                read_run(run.path)  # which refuses another program's
            run.write()
        path.unlink()


def _refuse_others_files(runs: Sequence[Run], own: str | None = None) -> None:
    """A run's directory may be there already, but not as a link, or with files that are no run's."""
    for run in runs:
        refuse_linked_folder(run.path)
        present = os.listdir(run.path) if run.path.is_dir() else []
        taken = [name for name in _RUN_FILES if name in present and name != own]
        if taken and not is_run(run.path, present):
            raise UsageError(
                f"{run.path / taken[0]} is not from a run, and would be replaced. "
                "Move it, or choose another output_dir."
            )


def _read_plan(path: Path) -> list[Run]:
    root, runs = path.parent.resolve(), []
    try:
        for name, saved in msgspec.json.decode(path.read_bytes(), type=_Plan).items():
            if not (target := (root / name).resolve()).is_relative_to(root):
                raise ValueError("it names a run outside its directory")
            if isinstance(saved, dict):
                recover_format_1(settings := parse_settings(saved), target)
            else:
                settings = parse_settings(from_yaml(saved if isinstance(saved, str) else saved[0]))
            record = saved[1] if isinstance(saved, tuple) else names.read_record(target, settings)
            runs.append(Run(target, settings, record))
    except (msgspec.DecodeError, ValueError) as error:
        raise UsageError(f"{path} is damaged: {error}.") from None
    return runs


def existing(folder: str | os.PathLike[str]) -> Path:
    path = typed_path(folder)
    if not path.is_dir():
        raise UsageError(f"{folder} is not a directory.")
    return path.resolve()


def find_runs(folder: Path) -> list[Run]:
    if not (paths := run_paths(folder)):
        raise UsageError(f"{folder} holds no pgrun run.")
    return [read_run(path) for path in paths]


# Held by the command, and by each job that another launcher runs for it, which may outlive it.
COMMAND_LOCK, JOB_LOCK = ".pgrun.lock", ".pgrun-job-{}.lock"
_LEASE_SECONDS = 60.0


@contextlib.contextmanager
def holding(folder: Path, name: str = COMMAND_LOCK) -> Iterator[None]:
    """The system frees the lock when its process ends, however that happens."""
    path = folder / name
    with contextlib.ExitStack() as held:
        with writing(folder):
            folder.mkdir(parents=True, exist_ok=True)
            if _leads_elsewhere(path):  # some versions of filelock empty the file they lock
                path.unlink()
            try:
                held.enter_context(
                    filelock.FileLock(path, timeout=1) if _can_lock(path) else _lease(path)
                )
            except filelock.Timeout:
                raise UsageError(f"{folder} is in use by a pgrun that is still running.") from None
        yield


def refuse_if_live(folder: Path) -> None:
    """Refuse if another process holds a directory above or below `folder`."""
    above = [path for parent in folder.parents for path in parent.glob(".pgrun*.lock")]
    for path in (*above, *folder.rglob(".pgrun*.lock")):
        if path != folder / COMMAND_LOCK and not _leads_elsewhere(path):
            with holding(path.parent, path.name):
                pass


def _can_lock(path: Path) -> bool:
    """Some Lustre and NFS mounts cannot. filelock's own fallback never gives up on a dead owner."""
    if sys.platform == "win32":
        return True
    import fcntl

    with open(path, "a+b") as file:
        try:
            fcntl.flock(file, fcntl.LOCK_SH | fcntl.LOCK_NB)
        except OSError as error:
            return error.errno not in (errno.ENOSYS, errno.ENOLCK, errno.ENOTSUP, errno.EOPNOTSUPP)
    return True


def _lease(path: Path) -> filelock.SoftFileLease:
    """A marker that its owner renews. On this machine, its process tells at once if it is alive."""
    lease = filelock.SoftFileLease(f"{path}.lease", lease_duration=_LEASE_SECONDS, timeout=1)
    here = rf"{re.escape(socket.gethostname())}(?![\w.-])"  # filelock may add a container's mark
    if (owner := lease.owner) and not re.match(here, owner.hostname):
        notify(f"Waiting up to {_LEASE_SECONDS:.0f} s to see if a job still uses {path.parent}.")
        lease.timeout += _LEASE_SECONDS
    return lease


def _leads_elsewhere(path: Path) -> bool:
    """Whether emptying `path` would empty a file of another name too."""
    try:
        facts = path.lstat()
    except FileNotFoundError:
        return False
    return stat.S_ISLNK(facts.st_mode) or (facts.st_nlink > 1 and facts.st_size > 0)
