"""`init.from`: find the saved policy that a new run starts from."""

import dataclasses
import functools
import hashlib
from pathlib import Path

from pgrun.config.schema import Settings
from pgrun.errors import UsageError
from pgrun.store.checkpoint import Checkpoint, Snapshot, choose, read_checkpoint
from pgrun.store.run import CHECKPOINT, run_paths, setting_folder
from pgrun.text import shown_path, typed_path


@dataclasses.dataclass(frozen=True)
class Origin:
    directory: Path
    checkpoint: Checkpoint
    policy: Snapshot

    @functools.cached_property
    def record(self) -> dict[str, str | int]:
        """For summary.json. The digest tells whether the directory still holds this policy."""
        weights = self.policy.tensors["network/parameters"]
        digest = hashlib.sha256(weights.tobytes()).hexdigest()[:16]
        return {
            "directory": str(self.directory),
            "episodes": self.policy.episodes,
            "digest": digest,
        }


def origin_directory(settings: Settings) -> Path:
    """The run that `init.from` names, or of a setting's seeds, the one with this run's seed."""
    root = typed_path(str(settings.init.origin))
    for folder in (root, root / f"seed_{settings.seed}"):
        if (folder / CHECKPOINT).exists():
            return folder
    if len(paths := run_paths(root)) == 1:
        return paths[0]
    named = f"init.from={shown_path(root)}"
    if not paths:
        raise UsageError(f"{named} holds no pgrun run.")
    if setting_folder(paths[0]) == root:
        raise UsageError(
            f"{named} has no checkpoint for seed {settings.seed}. Use its seeds, or start every seed "
            f"from one run, such as {shown_path(paths[0])}"
        )
    raise UsageError(
        f"{named} holds several settings. Name one run, or one setting's folder of seeds, such as "
        f"{shown_path(setting_folder(paths[0]))}"
    )


def open_origin(settings: Settings) -> Origin:
    checkpoint = read_checkpoint(folder := origin_directory(settings))
    return Origin(folder, checkpoint, choose(checkpoint, str(settings.init.checkpoint)))
