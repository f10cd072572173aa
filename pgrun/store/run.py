"""One seed of one configuration: its settings, the record of what it is, and its directory."""

import dataclasses
import functools
import os
import platform
import re
import sys
from collections.abc import Iterable, Mapping, Sequence
from pathlib import Path
from typing import Any

import msgspec
import yaml
from msgspec.structs import replace

from pgrun.config.schema import BUDGETS, Budget, Settings, parse_settings, to_dict
from pgrun.config.trees import Values
from pgrun.messages import UsageError
from pgrun.plugins.digests import CODE, VARIABLE, Digests
from pgrun.score import RECENT_EPISODES
from pgrun.store.files import write_json, write_whole, writing
from pgrun.text import spelled_budget, spelled_exactly
from pgrun.version import VERSION

CONFIG, RECORD, SUMMARY = "config.yaml", "record.json", "summary.json"
CHECKPOINT, EPISODES, UPDATES = "checkpoint.safetensors", "episodes.csv", "updates.csv"
EVENTS = "events.out.tfevents"
COMMAND, STUDY = ".pgrun-command", ".pgrun-study.json"  # in the command's own directory
RACE = ".race"  # the rounds of `pgrun tune`, out of sight of commands that compare runs
EXTENDED = "extended_from"  # a report's column

# The format of a run directory and its checkpoint: see docs/run-directory.md.
FORMAT = 4
_HEADER = "# pgrun run, format"


class EarlierBudget(msgspec.Struct, frozen=True):
    budget: Budget
    was_spent: bool  # the run had finished under it


class Record(msgspec.Struct, frozen=True, kw_only=True):
    """What makes a run what it is, beyond its settings. It is written when the run is laid out."""

    # The command that made it: how many folders up its directory lies, a digest that tells it from
    # other commands, the number of this run's job, and that job's value of each swept key.
    depth: int = 0
    command: str | None = None
    job: int = 0
    swept: dict[str, Any] = {}
    # Digests of the user's code and data. One that changed before a resume lists each, as in old>new.
    task: Digests = {}  # the environment's, and the job's variables
    learner: Digests = {}  # the rest, and the policies that init.from names
    changes: list[str] = []
    started_from: dict[str, str | int] | None = None
    earlier_budgets: list[EarlierBudget] = []


def _versions() -> dict[str, str]:
    loaded = [name for name in ("torch", "numba", "numpy", "gymnasium") if name in sys.modules]
    libraries: dict[str, str] = {name: str(sys.modules[name].__version__) for name in loaded}
    return {"pgrun": VERSION, "python": platform.python_version(), **libraries}


class Finding(msgspec.Struct, frozen=True):
    """One of a run's warnings."""

    kind: str
    text: str


class Summary(msgspec.Struct, kw_only=True):
    status: str  # running, finished, interrupted or failed; pending if the run has not started
    seed: int
    episodes: int = 0
    steps: int = 0
    updates: int = 0
    first_return: float | None = None  # of the untrained policy
    final_return: float | None = None  # the score
    scored_episodes: int | None = None
    recent_return: float | None = None  # the mean of the last 100
    seconds: float = 0.0
    error: str | None = None
    warnings: list[Finding] = []
    device: str | None = None
    # These three repeat the record.
    sources: dict[str, str] = {}
    source_changes: list[str] = []
    started_from: dict[str, str | int] | None = None
    versions: dict[str, str] = msgspec.field(default_factory=_versions)

    def has_reached(self, mark: float | None) -> bool:
        """Whether the mean of a full 100 returns stands at `mark` or above."""
        # Formats 1 to 3 had that mean as their score.
        recent = self.final_return if self.recent_return is None else self.recent_return
        if mark is None or recent is None:
            return False
        return self.episodes >= RECENT_EPISODES and recent >= mark


@dataclasses.dataclass(frozen=True)
class Run:
    path: Path
    settings: Settings
    record: Record = dataclasses.field(default_factory=Record)
    # From hydra.job.env_set. They may be secrets, so only the command that made the run has them.
    variables: Mapping[str, str] = dataclasses.field(default_factory=dict)

    @property
    def root(self) -> Path:
        """The directory of the command that made it."""
        return Path(*self.path.parts[: max(len(self.path.parts) - self.record.depth, 1)])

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
            getattr(summary, unit) >= amount for unit, amount in settings.budget.items()
        )

    @property
    def configuration(self) -> str:
        """The same for the seeds of one job. It is far quicker to find than the `identity`."""
        record = self.record
        return repr(
            (replace(self.settings, seed=0), record.task, record.learner, record.earlier_budgets)
        )

    def identity(self) -> Values:
        """Runs that agree in all of this differ only by seed."""
        values = self.settings.identity() | self.record.task | self.record.learner
        # Without a schedule, a run that was given a larger budget is the same as one that had it at first.
        if self.settings.follows_budget and (earlier := self.record.earlier_budgets):
            values[EXTENDED] = ", then ".join(spelled_budget(one.budget) for one in earlier)
        return values

    def as_finished_earlier(self) -> "list[Run]":
        """What it was each time that it finished, and was then given a larger budget."""
        budgets = self.record.earlier_budgets
        return [
            Run(
                self.path,
                replace(self.settings, **dict.fromkeys(BUDGETS) | earlier.budget),
                replace(self.record, earlier_budgets=budgets[:index]),
            )
            for index, earlier in enumerate(budgets)
            if earlier.was_spent
        ]

    def write(self) -> None:
        """The config comes last, since it is what makes the directory a run's."""
        with writing(self.path):
            self.path.mkdir(parents=True, exist_ok=True)
        write_json(self.path / RECORD, self.saved_record())
        write_whole(self.path / CONFIG, config_file(self.settings))

    def saved_record(self) -> Record:
        """JSON cannot hold every value, so the swept ones are saved as text."""
        swept = {key: spelled_exactly(value) for key, value in self.record.swept.items()}
        return replace(self.record, swept=swept)

    def write_summary(self, summary: Summary) -> None:
        record = self.record
        sources = {key.removeprefix(CODE): v for key, v in (record.task | record.learner).items()}
        known = {"source_changes": record.changes, "started_from": record.started_from}
        write_json(self.path / SUMMARY, replace(summary, sources=sources, **known))

    def read_summary(self) -> Summary:
        summary = _read_json(self.path / SUMMARY, Summary)
        return summary or Summary(status="pending", seed=self.settings.seed)


def _read_json[Struct: msgspec.Struct](path: Path, kind: type[Struct]) -> Struct | None:
    try:
        return msgspec.json.decode(path.read_bytes().decode("utf-8-sig"), type=kind)
    except FileNotFoundError:
        return None
    except (msgspec.DecodeError, UnicodeError) as error:
        raise UsageError(f"{path} is damaged: {error}.") from None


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


def read_settings(path: Path) -> Settings:
    content = (path / CONFIG).read_bytes()
    refuse_newer(path, format_of(content) or FORMAT)
    try:
        return parse_settings(from_yaml(content))
    except ValueError as error:
        raise UsageError(f"{path / CONFIG} is damaged: {error}.") from None
    except UsageError as error:
        raise UsageError(f"{path / CONFIG}: {error}") from None


def read_run(path: Path) -> Run:
    settings = read_settings(path)
    return Run(path, settings, read_record(path, settings))


def read_record(path: Path, settings: Settings) -> Record:
    return _read_json(path / RECORD, Record) or _migrated(Run(path, settings))


def _migrated(run: Run) -> Record:
    """Formats 1 to 3 had no record, and kept what they knew of it in the summary."""
    summary, settings = run.read_summary(), run.settings
    digests = {CODE + name: digest for name, digest in summary.sources.items()}
    of_learner = [name for plugin in settings.plugins for name in plugin.imports()]

    def is_learners(key: str) -> bool:
        def is_among(names: list[str]) -> bool:
            return any(f"{CODE}{name}.".replace(":", ".").startswith(f"{key}.") for name in names)

        if not settings.env.imports():
            return bool(of_learner) and not key.startswith((VARIABLE, f"{CODE}__main__"))
        return is_among(of_learner) and not is_among(settings.env.imports())

    above = run.path.parents[:2] if setting_folder(run.path) != run.path else ()
    roots = [up for up in above if (up / COMMAND).exists() or (up / "results.csv").exists()]
    return Record(
        depth=above.index(roots[0]) + 1 if roots else 0,
        task={key: digest for key, digest in digests.items() if not is_learners(key)},
        learner={key: digest for key, digest in digests.items() if is_learners(key)},
        changes=summary.source_changes,
        started_from=summary.started_from,
    )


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


def config_file(settings: Settings) -> bytes:
    """Its first line also tells a command that takes it as its config that the values are plain."""
    return f"{_HEADER} {FORMAT}\n{to_yaml(settings)}".encode()


def to_yaml(settings: Settings) -> str:
    unseeded = repr(replace(settings, seed=0))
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
