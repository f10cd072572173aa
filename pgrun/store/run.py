"""One seed of one configuration, and its directory."""

import dataclasses
import functools
import math
import os
import platform
import re
import sys
from collections.abc import Iterable, Iterator, Sequence
from pathlib import Path
from typing import Any

import msgspec
import yaml

from pgrun.config.schema import (
    BUDGETS,
    RECENT_EPISODES,
    Settings,
    defining_values,
    parse_settings,
    to_dict,
)
from pgrun.errors import UsageError
from pgrun.store.files import write_json, write_whole, writing
from pgrun.version import VERSION

CONFIG, SUMMARY, CHECKPOINT = "config.yaml", "summary.json", "checkpoint.safetensors"
EPISODES, UPDATES, EVENTS = "episodes.csv", "updates.csv", "events.out.tfevents"

# The format of a run directory and its checkpoint: see docs/run-directory.md.
FORMAT = 3
_HEADER = "# pgrun run, format"


def _versions() -> dict[str, str]:
    loaded = [name for name in ("torch", "numba", "numpy", "gymnasium") if name in sys.modules]
    libraries: dict[str, str] = {name: str(sys.modules[name].__version__) for name in loaded}
    return {"pgrun": VERSION, "python": platform.python_version(), **libraries}


class Summary(msgspec.Struct, kw_only=True):
    status: str  # running, finished, interrupted or failed; pending if the run has not started
    seed: int
    episodes: int = 0
    steps: int = 0
    updates: int = 0
    final_return: float | None = None
    seconds: float = 0.0
    error: str | None = None
    device: str | None = None
    # Digests of the user's modules. One that changed before a resume lists them all, as in old>new.
    sources: dict[str, str] = {}
    source_changes: list[str] = []
    started_from: dict[str, str | int] | None = None  # the policy that init.from gave it
    versions: dict[str, str] = msgspec.field(default_factory=_versions)

    def has_reached(self, mark: float | None) -> bool:
        """Whether the mean of a full 100 returns stands at `mark` or above."""
        if mark is None or self.final_return is None:
            return False
        return self.episodes >= RECENT_EPISODES and self.final_return >= mark


@dataclasses.dataclass(frozen=True)
class Run:
    path: Path
    settings: Settings

    @property
    def has_checkpoint(self) -> bool:
        return (self.path / CHECKPOINT).exists()

    @property
    def is_finished(self) -> bool:
        """Under the present settings, whose budget may have grown since the summary was written."""
        summary, settings = self.read_summary(), self.settings
        if summary.status != "finished" or summary.final_return is None:
            return False
        return summary.has_reached(settings.stop_at) or any(
            getattr(summary, kind) >= (getattr(settings, kind) or math.inf) for kind in BUDGETS
        )

    def write_config(self) -> None:
        with writing(self.path):
            self.path.mkdir(parents=True, exist_ok=True)
        text = f"{_HEADER} {FORMAT}\n{to_yaml(self.settings)}"
        write_whole(self.path / CONFIG, text.encode())

    def write_summary(self, summary: Summary) -> None:
        write_json(self.path / SUMMARY, summary)

    def read_summary(self) -> Summary:
        try:
            return msgspec.json.decode((self.path / SUMMARY).read_text("utf-8-sig"), type=Summary)
        except FileNotFoundError:
            return Summary(status="pending", seed=self.settings.seed)
        except (msgspec.DecodeError, UnicodeError) as error:
            raise UsageError(f"{self.path / SUMMARY} is damaged: {error}.") from None


def setting_folder(run: Path) -> Path:
    """The directory that holds a run and the other seeds of its setting."""
    return run.parent if re.fullmatch(r"seed_\d+", run.name) else run


def own_events(names: Iterable[str]) -> list[str]:
    """The event files that training wrote, in order. Other programs' may lie beside them."""
    return sorted(name for name in names if name.startswith(EVENTS) and name.endswith(".pgrun"))


def refuse_newer(path: Path, found: int) -> None:
    if found > FORMAT:
        raise UsageError(
            f"{path} has format {found}, and this pgrun reads up to format {FORMAT}. Upgrade pgrun."
        )


def format_of(config: bytes) -> int | None:
    """None if the text of a config.yaml has lost its first line, or is another program's."""
    found = re.search(rf"{_HEADER} (\d+)".encode(), config[:64])
    return int(found[1]) if found else None


def read_run(path: Path) -> Run:
    content = (path / CONFIG).read_bytes()
    refuse_newer(path, format_of(content) or FORMAT)
    try:
        tree = from_yaml(content)
    except ValueError as error:
        raise UsageError(f"{path / CONFIG} is damaged: {error}.") from None
    try:
        return Run(path, parse_settings(tree))
    except UsageError as error:
        raise UsageError(f"{path / CONFIG}: {error}") from None


def run_paths(root: Path) -> list[Path]:
    """Every run directory at or below `root`, with numbers in names in numeric order."""
    found = []
    for folder, subfolders, names in os.walk(root):
        subfolders[:] = [name for name in subfolders if not name.startswith(".")]
        if is_run(Path(folder), names):
            found.append(Path(folder))
    return sorted(found, key=lambda path: (path.parent, len(path.name), path.name))


def is_run(folder: Path, names: Sequence[str]) -> bool:
    """Whether `folder`, which holds files of these `names`, is a run's."""
    return CONFIG in names and (
        CHECKPOINT in names or EPISODES in names or bool(format_of((folder / CONFIG).read_bytes()))
    )


# YAML is slow, and runs mostly differ only in their seed, so the rest is written and read once.
_SEED_LINE = re.compile(rb"(?:#[\w ,]*\n)?seed: (0|[1-9]\d*)\n")
_bodies: dict[str, str] = {}
_MOST_BODIES = 4096


def to_yaml(settings: Settings) -> str:
    unseeded = repr(msgspec.structs.replace(settings, seed=0))
    if (body := _bodies.get(unseeded)) is None:
        if len(_bodies) >= _MOST_BODIES:
            _bodies.clear()
        tree = {key: value for key, value in to_dict(settings).items() if key != "seed"}
        body = _bodies[unseeded] = yaml.dump(
            tree, Dumper=yaml.CSafeDumper, sort_keys=False, allow_unicode=True
        )
    return f"seed: {settings.seed}\n{body}"


def from_yaml(text: str | bytes) -> dict[str, Any]:
    """Raises ValueError if `text` is not a YAML mapping. Do not edit what lies inside the result."""
    content = text.encode() if isinstance(text, str) else text
    if seeded := _SEED_LINE.match(content):
        tree = _parsed(content[: seeded.start(1)] + b"-1" + content[seeded.end(1) :])
        if tree["seed"] == -1:  # unless a later line gives another
            return tree | {"seed": int(seeded[1])}
    return dict(_parsed(content))


@functools.lru_cache(_MOST_BODIES)
def _parsed(text: bytes) -> dict[str, Any]:
    try:
        tree = yaml.load(text, yaml.CSafeLoader)
    except yaml.YAMLError as error:
        raise ValueError(" ".join(str(error).split())) from None
    if not isinstance(tree, dict):
        raise ValueError("it holds no settings")
    return tree


def differing_keys(first: Settings, second: Settings) -> list[str]:
    """Compared as text, since to `==` a NaN differs from itself, and 1 is the same as true."""
    ours, theirs = (
        {key: repr(value) for key, value in defining_values(settings).items()}
        for settings in (first, second)
    )
    return sorted({key for key, _ in ours.items() ^ theirs.items()})


def all_kwargs(settings: Settings) -> Iterator[dict[str, Any]]:
    yield settings.env.kwargs
    for part in (*settings.plugins, *settings.env.wrappers):
        yield part.kwargs
