"""Writing files so that failures are clear and leave nothing half-written.

A run directory may be someone else's, so a link in it must never lead a write elsewhere.
"""

import contextlib
import os
import stat
import time
from collections.abc import Iterator
from pathlib import Path

import msgspec

from pgrun.messages import UsageError

_RETRY_SECONDS = (0.01, 0.03, 0.1, 0.3, 1.0)


class StorageError(UsageError):
    """The disk refused a write. No run is at fault, so all stop, and all can be resumed."""


class FileInUseError(StorageError):
    """On Windows, a program such as Excel keeps others from writing a file that it has open."""


@contextlib.contextmanager
def writing(path: Path) -> Iterator[None]:
    try:
        yield
    except OSError as error:
        is_allowed = os.path.isfile(path) and all(
            os.access(p, os.W_OK) for p in (path, path.parent)
        )
        if isinstance(error, PermissionError) and is_allowed:
            raise FileInUseError(f"{path} is open in another program. Close it there.") from None
        raise StorageError(f"Cannot write {path}: {error.strerror or error}.") from None


def write_whole(path: Path, content: bytes, durable: bool = False) -> None:
    """Replace `path` in one step, so a reader finds either the old file or the new one.

    A link at `path` is replaced, not followed.
    """
    # TensorBoard reads any file with "tfevents" in its name.
    partial = path.with_name(f".{path.name.replace('tfevents', '')}.partial")
    with writing(path):
        try:
            partial.unlink(missing_ok=True)  # it may be a link
            with open(partial, "xb") as file:
                file.write(content)
                if durable:
                    file.flush()
                    os.fsync(file.fileno())
            _replace(partial, path)
        except OSError:
            partial.unlink(missing_ok=True)
            raise


def _replace(source: Path, target: Path) -> None:
    """Windows refuses while anything reads either file, such as a virus scanner or `pgrun report`."""
    for seconds in _RETRY_SECONDS:
        with contextlib.suppress(PermissionError):
            return os.replace(source, target)
        time.sleep(seconds)
    os.replace(source, target)


def json_bytes(value: object) -> bytes:
    return msgspec.json.format(msgspec.json.encode(value)) + b"\n"


def write_json(path: Path, value: object) -> None:
    write_whole(path, json_bytes(value))


def append(path: Path, content: bytes) -> None:
    with writing(path), open(path, "ab") as file:
        file.write(content)


def refuse_linked_folder(path: Path) -> None:
    """`path` must be built on a resolved directory. It need not exist yet."""
    if Path(os.path.realpath(path)) != path:  # which also follows Windows' junctions
        raise UsageError(
            f"{path} contains a link, which pgrun will not write through. Remove the link."
        )


def refuse_link(path: Path) -> None:
    """For a file that pgrun means to append to or copy. It need not exist."""
    if os.path.lexists(path) and not stat.S_ISREG(path.lstat().st_mode):
        raise UsageError(
            f"{path} is a link or a special file, which pgrun will not write to. "
            "Replace it with a copy."
        )
