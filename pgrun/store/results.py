"""Tables and figures. Their names are ordinary ones, so pgrun lists those that it wrote."""

import hashlib
import itertools
import os
import re
from pathlib import Path

import msgspec

from pgrun.messages import notify
from pgrun.store.files import FileInUseError, write_whole
from pgrun.store.run import CONFIG, format_of
from pgrun.text import shown_path

LISTING = ".pgrun-results.json"
# From each file's name to the digests of its two latest versions.
Listing = dict[str, list[str]]

# How to know the results of format 1, which kept no listing.
_OPENINGS = {
    "results.csv": b"rank,env,",
    "curves.csv": b"rank,env,setting,metric,",
    "variance.csv": b"returns,baseline,variance,",
    "eval.json": b'{\n  "checkpoint": ',
    "report.html": b'<!doctype html>\n<html lang="en">\n<head>\n<meta charset="utf-8">\n'
    b'<meta name="viewport" content="width=device-width, initial-scale=1">\n<title>pgrun report<',
}
_FIGURE = re.compile(r"(returns|variance|curves|ranking|heat_map)(_\d+)?\.(png|pdf)")


def write_result(path: Path, content: bytes) -> Path:
    """Write `path`, or a file beside it if `path` is in use or not as pgrun left it. Returns which."""
    listing, reason = _read_listing(path.parent), "pgrun did not write"
    for attempt in itertools.count():
        mark = ".pgrun" if attempt == 1 else f".pgrun-{attempt}"
        chosen = path.with_name(f"{path.stem}{mark}{path.suffix}") if attempt else path
        present = []
        if os.path.lexists(chosen):
            if not chosen.is_file() or chosen.is_symlink():
                continue
            present = [_digest(chosen.read_bytes())]
            if present[0] not in listing.get(chosen.name, ()):
                continue
        # The listing goes first and keeps the old digest, so a kill between the two writes is harmless.
        listing[chosen.name] = [_digest(content), *present]
        _write_listing(path.parent, listing)
        try:
            write_whole(chosen, content)
            break
        except FileInUseError:
            reason = "is open in another program"
    if chosen != path:
        notify(f"Kept {shown_path(path)}, which {reason}, and wrote {chosen.name} beside it.")
    return chosen


def list_earlier_results(folder: Path) -> None:
    """Call before config.yaml gets a newer format: the old one is how its figure is known."""
    if not (folder / LISTING).exists() and (listing := _read_listing(folder)):
        _write_listing(folder, listing)


def _digest(content: bytes) -> str:
    return hashlib.sha256(content).hexdigest()


def _read_listing(folder: Path) -> Listing:
    try:
        return msgspec.json.decode((folder / LISTING).read_bytes(), type=Listing)
    except (FileNotFoundError, msgspec.DecodeError):
        return {path.name: [_digest(path.read_bytes())] for path in _results_of_format_1(folder)}


def _write_listing(folder: Path, listing: Listing) -> None:
    write_whole(folder / LISTING, msgspec.json.encode(listing))


def _results_of_format_1(folder: Path) -> list[Path]:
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
