"""One command at a time in a directory."""

import contextlib
import errno
import re
import socket
import stat
import sys
from collections.abc import Iterator
from pathlib import Path

import filelock

from pgrun.caller import notify
from pgrun.errors import UsageError
from pgrun.store.files import writing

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
