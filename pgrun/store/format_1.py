"""What format 1 lost or never recorded, worked out from the rest of the directory."""

import re
from pathlib import Path

import msgspec

from pgrun.config.schema import Settings
from pgrun.store.run import CONFIG, all_kwargs, format_of, read_run

_OPENINGS = {
    "results.csv": b"rank,env,",
    "curves.csv": b"rank,env,setting,metric,",
    "variance.csv": b"returns,baseline,variance,",
    "eval.json": b'{\n  "checkpoint": ',
    "report.html": b'<!doctype html>\n<html lang="en">\n<head>\n<meta charset="utf-8">\n'
    b'<meta name="viewport" content="width=device-width, initial-scale=1">\n<title>pgrun report<',
}
_FIGURE = re.compile(r"(returns|variance|curves|ranking|heat_map)(_\d+)?\.(png|pdf)")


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


def results_in(folder: Path) -> list[Path]:
    """The tables and figures that pgrun wrote here before it kept a list of them."""
    tables = [
        path
        for name, opening in _OPENINGS.items()
        if (path := folder / name).is_file() and path.read_bytes().startswith(opening)
    ]
    is_run = (folder / CONFIG).is_file() and format_of((folder / CONFIG).read_bytes()) == 1
    if not tables and not is_run:
        return []
    return tables + [
        path
        for path in folder.iterdir()
        if _FIGURE.fullmatch(path.name) and path.is_file() and b"Matplotlib" in path.read_bytes()
    ]
