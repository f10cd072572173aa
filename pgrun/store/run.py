"""One seed of one configuration, and its directory."""

import dataclasses
import math
import os
import platform
import sys
from pathlib import Path

import msgspec
import yaml

from pgrun.config.schema import BUDGETS, RECENT_EPISODES, Settings, parse_settings, to_dict
from pgrun.errors import UsageError
from pgrun.store.files import write_json, write_whole, writing
from pgrun.version import VERSION

CONFIG, SUMMARY, CHECKPOINT = "config.yaml", "summary.json", "checkpoint.safetensors"
EPISODES, UPDATES, EVENTS = "episodes.csv", "updates.csv", "events.out.tfevents"

# The format of a run directory and its checkpoint: see docs/run-directory.md.
FORMAT = 1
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
    versions: dict[str, str] = msgspec.field(default_factory=_versions)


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
        stop_at = math.inf if settings.stop_at is None else settings.stop_at
        return (summary.episodes >= RECENT_EPISODES and summary.final_return >= stop_at) or any(
            getattr(summary, kind) >= (getattr(settings, kind) or math.inf) for kind in BUDGETS
        )

    def write_config(self) -> None:
        unseeded = msgspec.json.encode(msgspec.structs.replace(self.settings, seed=0))
        if (body := _yaml_bodies.get(unseeded)) is None:
            tree = {key: value for key, value in to_dict(self.settings).items() if key != "seed"}
            _yaml_bodies.clear()
            body = _yaml_bodies[unseeded] = yaml.dump(
                tree, Dumper=yaml.CSafeDumper, sort_keys=False, allow_unicode=True
            )
        with writing(self.path):
            self.path.mkdir(parents=True, exist_ok=True)
        text = f"{_HEADER} {FORMAT}\nseed: {self.settings.seed}\n{body}"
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


# Consecutive runs mostly differ only in their seed, and YAML is slow to write.
_yaml_bodies: dict[bytes, str] = {}


def refuse_newer(path: Path, found: int) -> None:
    if found > FORMAT:
        raise UsageError(
            f"{path} has format {found}, and this pgrun reads up to format {FORMAT}. Upgrade pgrun."
        )


def read_run(path: Path) -> Run:
    try:
        content = (path / CONFIG).read_bytes()
        version = content.partition(_HEADER.encode())[2].split(maxsplit=1)[:1]
        refuse_newer(path, int(version[0]) if version else FORMAT)
        tree = yaml.load(content, yaml.CSafeLoader)
        if not isinstance(tree, dict):
            raise ValueError("it holds no settings")
    except (yaml.YAMLError, ValueError) as error:
        raise UsageError(f"{path / CONFIG} is damaged: {' '.join(str(error).split())}.") from None
    try:
        return Run(path, parse_settings(tree))
    except UsageError as error:
        raise UsageError(f"{path / CONFIG}: {error}") from None


def run_paths(root: Path) -> list[Path]:
    """Every run directory at or below `root`, with numbers in names in numeric order."""
    found = []
    for folder, subfolders, names in os.walk(root):
        subfolders[:] = [name for name in subfolders if not name.startswith(".")]
        if CONFIG in names and (CHECKPOINT in names or EPISODES in names or _is_ours(Path(folder))):
            found.append(Path(folder))
    return sorted(found, key=lambda path: (path.parent, len(path.name), path.name))


def _is_ours(folder: Path) -> bool:
    return _HEADER.encode() in (folder / CONFIG).read_bytes()[:64]
