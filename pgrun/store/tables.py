"""Read a run's CSV logs."""

import csv
import io
from pathlib import Path

import numpy as np

from pgrun.errors import UsageError
from pgrun.store.run import EPISODES

EPISODE_COLUMNS = ["episode", "steps", "episode_return", "episode_length"]


def read_table(path: Path, is_complete: bool = True) -> dict[str, np.ndarray]:
    """A CSV log's columns, with NaN for an empty cell. An incomplete log may end in half a line."""
    try:
        text = path.read_text("utf-8-sig") if path.exists() else ""
        header, _, body = (f"{text}\n" if is_complete else text[: text.rfind("\n") + 1]).partition(
            "\n"
        )
        names = next(csv.reader([header]), [])
        needed = EPISODE_COLUMNS if path.name == EPISODES else ["episode", "steps"]
        if names and not set(needed) <= set(names):
            raise ValueError(f"its first line must hold {','.join(needed)}, with commas between")
        body = body.replace(",,", ",nan,").replace(",,", ",nan,").replace(",\n", ",nan\n")
        if not body.strip():
            return {name: np.empty(0) for name in names}
        table = np.loadtxt(io.StringIO(body), delimiter=",", quotechar='"', ndmin=2)
        table = table[~np.isnan(table[:, 1:]).all(1)]
        return dict(zip(names, table.T, strict=True))
    except ValueError as error:
        raise UsageError(f"Cannot read {path}: {error}") from None
