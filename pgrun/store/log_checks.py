"""Whether a run's logs are still fit to be continued from its checkpoint."""

import os
from pathlib import Path

from pgrun.config.schema import SUCCESS
from pgrun.errors import UsageError
from pgrun.store.checkpoint import Checkpoint
from pgrun.store.links import plain_file
from pgrun.store.run import EPISODES, UPDATES, own_events
from pgrun.store.tables import INFO

SUCCESS_COLUMN = f",{INFO}{SUCCESS}".encode()


def refuse_linked_logs(folder: Path) -> None:
    for name in (EPISODES, UPDATES, *own_events(os.listdir(folder))):
        plain_file(folder / name)


def check_logs(folder: Path, checkpoint: Checkpoint) -> dict[str, int]:
    """The sizes that resuming cuts the logs to. The CSV files must still be as they were written."""
    (episodes, steps, updates), sizes = checkpoint.counts, dict(checkpoint.log_sizes)
    if not episodes:
        return sizes | {EPISODES: 0}
    widened = sizes.get(EPISODES, 0) + len(SUCCESS_COLUMN) + episodes  # since the checkpoint
    for name, candidates, start in (
        (EPISODES, [sizes.get(EPISODES, 0), widened], f"{episodes},{steps},"),
        (UPDATES, [sizes.get(UPDATES, 0)], f"{updates},{episodes},"),
    ):
        if not (fitting := [size for size in candidates if _ends_row(folder / name, size, start)]):
            raise UsageError(
                f"{folder / name} is missing, or was changed or saved again since the checkpoint. "
                "Restore the file that pgrun wrote to resume this run."
            )
        sizes[name] = fitting[0]
    return sizes


def _ends_row(path: Path, size: int, start: str) -> bool:
    """Whether the file's first `size` bytes end with a whole row that has this start."""
    if not path.exists() or path.stat().st_size < size:
        return False
    with open(path, "rb") as file:
        file.seek(max(size - 4096, 0))
        tail = file.read(min(size, 4096))
    return tail.endswith(b"\n") and tail.splitlines()[-1].startswith(start.encode())
