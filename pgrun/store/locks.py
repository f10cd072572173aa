"""Claiming a directory where the file system has no locks, as on some Lustre and NFS mounts.

The owner keeps a marker file, and changes it every few seconds to show that it is alive.
"""

import contextlib
import errno
import itertools
import os
import platform
import sys
import threading
import time
from collections.abc import Iterator
from pathlib import Path
from typing import BinaryIO

from pgrun.caller import notify
from pgrun.errors import UsageError
from pgrun.store.files import plain_file, writing

_BEAT_SECONDS, _SILENT_SECONDS = 2.0, 60.0


def can_lock(path: Path) -> bool:
    """filelock's own fallback cannot tell when an owner on another machine has died."""
    if sys.platform == "win32":
        return True
    import fcntl

    with open(path, "a+b") as file:
        try:
            fcntl.flock(file, fcntl.LOCK_SH | fcntl.LOCK_NB)
        except OSError as error:
            return error.errno not in (errno.ENOSYS, errno.ENOLCK, errno.ENOTSUP, errno.EOPNOTSUPP)
    return True


@contextlib.contextmanager
def marking(path: Path) -> Iterator[None]:
    with writing(path):
        file = _create(path)
    owner, done = f"{platform.node()}\n{os.getpid()}\n".encode(), threading.Event()

    def keep_beating() -> None:
        for beat in itertools.count():
            with contextlib.suppress(OSError):  # a full disk is for training to report
                os.pwrite(file.fileno(), owner + b"%d" % beat, 0)
                os.fsync(file.fileno())  # or NFS may keep it from other machines
            if done.wait(_BEAT_SECONDS):
                return

    heart = threading.Thread(target=keep_beating, daemon=True)
    heart.start()
    try:
        yield
    finally:
        done.set()
        heart.join()
        with contextlib.suppress(OSError):
            file.close()
            if path.read_bytes().startswith(owner):  # else another has taken over
                path.unlink()


def _create(path: Path) -> BinaryIO:
    while True:
        with contextlib.suppress(FileExistsError):
            return open(path, "xb")
        plain_file(path)
        with contextlib.suppress(FileNotFoundError):  # its owner has just finished
            if not _is_abandoned(path):
                raise UsageError(
                    f"{path.parent} is in use by a pgrun that is still running. "
                    f"If you are sure that none is, delete {path}."
                )
            path.unlink()


def _is_abandoned(path: Path) -> bool:
    seen = path.read_bytes()
    match seen.decode(errors="replace").split("\n"):
        case [host, pid, _] if host == platform.node() and pid.isdecimal():
            return not _is_running(int(pid))
    # Watching for a change, unlike reading the file's age, needs no agreement between clocks.
    notify(f"Waiting up to {_SILENT_SECONDS:.0f} s to see if a job still uses {path.parent}.")
    deadline = time.monotonic() + _SILENT_SECONDS
    while time.monotonic() < deadline:
        time.sleep(_BEAT_SECONDS / 2)
        if path.read_bytes() != seen:
            return False
    return True


def _is_running(pid: int) -> bool:
    try:
        os.kill(pid, 0)  # which sends no signal
    except (ProcessLookupError, OverflowError):
        return False
    except PermissionError:  # another user's
        pass
    return True
