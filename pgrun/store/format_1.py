"""What format 1 lost or never recorded, worked out from the rest of the directory."""

from pathlib import Path

import msgspec

from pgrun.config.schema import Settings
from pgrun.store.run import CONFIG, read_run
from pgrun.store.settings_text import all_kwargs


def recover_kwargs(settings: Settings, folder: Path) -> None:
    """Put back, from config.yaml, the arguments that were saved wrongly as JSON.

    Users' code could also edit a list or a mapping before it was saved, but no single value.
    """
    if not any(all_kwargs(settings)) or not (folder / CONFIG).exists():
        return
    for saved, typed in zip(
        all_kwargs(settings), all_kwargs(read_run(folder).settings), strict=False
    ):
        for name in saved.keys() & typed.keys():
            was_editable = isinstance(typed[name], list | dict)
            if was_editable or msgspec.json.encode(typed[name]) == msgspec.json.encode(saved[name]):
                saved[name] = typed[name]
