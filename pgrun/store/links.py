"""A run directory may be someone else's, so a link in it must never lead a write elsewhere."""

import os
import stat
from pathlib import Path

from pgrun.errors import UsageError
from pgrun.store.files import write_whole


def refuse_linked_folder(path: Path) -> None:
    """`path` must be built on a resolved directory. It need not exist yet."""
    if Path(os.path.realpath(path)) != path:  # which also follows Windows' junctions
        raise UsageError(
            f"{path} contains a link, which pgrun will not write through. Remove the link."
        )


def plain_file(path: Path) -> os.stat_result | None:
    """The facts of a file that pgrun means to write, or None if it is missing."""
    try:
        facts = path.lstat()
    except FileNotFoundError:
        return None
    if not stat.S_ISREG(facts.st_mode):
        raise UsageError(
            f"{path} is a link or a special file, which pgrun will not write to. "
            "Replace it with a copy."
        )
    return facts


def unshare(path: Path) -> None:
    """Give a hard-linked file, such as `cp -al` makes, contents of its own."""
    if path.lstat().st_nlink > 1:
        write_whole(path, path.read_bytes(), durable=True)


def leads_elsewhere(path: Path) -> bool:
    """Whether emptying `path` would empty a file of another name too."""
    try:
        facts = path.lstat()
    except FileNotFoundError:
        return False
    return stat.S_ISLNK(facts.st_mode) or (facts.st_nlink > 1 and facts.st_size > 0)
