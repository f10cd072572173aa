"""A finished run's files are kept aside while it trains further, and put back if that fails."""

import os
import shutil
from pathlib import Path

from pgrun.store.checkpoint import read_checkpoint
from pgrun.store.directory import new_directory
from pgrun.store.files import refuse_link, refuse_linked_folder, write_whole, writing
from pgrun.store.run import (
    CHECKPOINT,
    CONFIG,
    EPISODES,
    EVENTS,
    RECORD,
    SUMMARY,
    UPDATES,
    own_events,
)

_BACKUP, _PARTIAL, _FAILED = ".pgrun-finished", ".pgrun-finished.partial", ".failed-resume"
_HIDDEN_EVENTS = ".pgrun-events"  # or TensorBoard would show the backup as a run


def exists(folder: Path) -> bool:
    return (folder / _BACKUP).is_dir()


def make(folder: Path) -> None:
    discard(folder)
    with writing(folder / _BACKUP):
        (folder / _PARTIAL).mkdir()
        try:
            _copy(folder, folder / _PARTIAL)
            os.rename(folder / _PARTIAL, folder / _BACKUP)
        finally:
            shutil.rmtree(folder / _PARTIAL, ignore_errors=True)


def discard(folder: Path) -> None:
    """Renamed first, so that a kill never leaves half a backup to be restored."""
    for name in (_PARTIAL, _BACKUP):
        if os.path.lexists(path := folder / name):
            refuse_linked_folder(path)
            with writing(path):
                shutil.rmtree(path.rename(folder / _PARTIAL))


def has_trained_since(folder: Path) -> bool:
    return _episodes(folder) > _episodes(folder / _BACKUP)


def restore(folder: Path) -> Path | None:
    """Returns the run directory where any further training has been kept."""
    backup, attempt = folder / _BACKUP, None
    refuse_linked_folder(backup)
    for name in (finished := _files_in(backup)):
        refuse_link(_path(backup, name))
    if has_trained_since(folder):
        _copy(folder, attempt := new_directory(folder / _FAILED))
    with writing(folder):
        for name in set(_files_in(folder)) - {CONFIG, *finished}:
            (folder / name).unlink()
    _copy(backup, folder)
    discard(folder)
    return attempt


def _episodes(folder: Path) -> int:
    return read_checkpoint(folder).episodes if (folder / CHECKPOINT).exists() else 0


def _files_in(folder: Path) -> list[str]:
    """The checkpoint comes first, since an earlier one fits later logs, but not the reverse."""
    present = [name.replace(_HIDDEN_EVENTS, EVENTS) for name in os.listdir(folder)]
    ordered = (CHECKPOINT, EPISODES, UPDATES, *own_events(present), SUMMARY, RECORD, CONFIG)
    return [name for name in ordered if name in present]


def _path(folder: Path, name: str) -> Path:
    is_backup = folder.name in (_BACKUP, _PARTIAL)
    return folder / (name.replace(EVENTS, _HIDDEN_EVENTS) if is_backup else name)


def _copy(source: Path, target: Path) -> None:
    for name in _files_in(source):
        copy = _path(target, name)
        write_whole(copy, _path(source, name).read_bytes(), durable=copy.exists())
