"""checkpoint.safetensors: all that resuming needs, and snapshots of the policy. No pickle anywhere."""

import dataclasses
import hashlib
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import google_crc32c
import msgspec
import numpy as np
import safetensors
import safetensors.numpy
from msgspec.structs import astuple

from pgrun.config.schema import Settings, parse_settings
from pgrun.messages import UsageError
from pgrun.score import RECENT_EPISODES
from pgrun.state import under, within
from pgrun.store.files import write_whole
from pgrun.store.run import (
    CHECKPOINT,
    CONFIG,
    FORMAT,
    SUMMARY,
    from_yaml,
    read_settings,
    refuse_newer,
    to_yaml,
)

Tensors = dict[str, np.ndarray]
MID_TRAINING = "mid-training"
ENVIRONMENT = "environment/state"


class KeptPolicy(NamedTuple):
    episodes: int  # played before it
    score: float | None
    scored_episodes: int
    tensors: Tensors  # the policy's, and the environment's state if it has any


@dataclasses.dataclass(frozen=True)
class Checkpoint:
    path: Path  # the run's directory
    settings: Settings
    tensors: Tensors
    episodes: int  # played before the policy in `tensors`
    kept: dict[str, KeptPolicy]  # under "best", and episode numbers
    seconds: float
    spaces: str | None = None  # which envs.saved_spaces reads
    log_sizes: dict[str, int] = dataclasses.field(default_factory=dict)

    @property
    def policy(self) -> Tensors:
        return within("policy", self.tensors)

    @property
    def environment_state(self) -> np.ndarray | None:
        return self.tensors.get(ENVIRONMENT)

    @property
    def digest(self) -> str:
        return hashlib.sha256(self.policy["network/parameters"].tobytes()).hexdigest()[:16]

    def choose(self, which: str) -> "Checkpoint":
        """With a kept policy in place of the last: "best", an episode number, or MID_TRAINING."""
        last = KeptPolicy(self.episodes, None, 0, self.policy | _of_environment(self.tensors))
        by_episode = {policy.episodes: policy for policy in (last, *self.kept.values())}
        if which in ("last", "best"):
            chosen = self.kept.get(which, last)
        elif which == MID_TRAINING:
            chosen = _mid_training([by_episode[episodes] for episodes in sorted(by_episode)])
        elif which.isdecimal() and int(which) in by_episode:
            chosen = by_episode[int(which)]
        else:
            numbers = ", ".join(map(str, sorted(by_episode)))
            raise UsageError(
                f"There is no checkpoint {which}. Choose last, best, or one of these episodes: {numbers}."
            )
        tensors = {name: value for name, value in self.tensors.items() if name != ENVIRONMENT}
        tensors |= under("policy", chosen.tensors) | _of_environment(chosen.tensors)
        tensors.pop(f"policy/{ENVIRONMENT}", None)
        return dataclasses.replace(self, tensors=tensors, episodes=chosen.episodes)

    @property
    def counts(self) -> tuple[int, int, int]:
        """Episodes, steps and updates."""
        episodes, steps, updates = self.tensors["tally/counts"].tolist()
        return episodes, steps, updates

    def check_fit(self, policy: Tensors) -> None:
        saved = self.policy
        for name, value in policy.items():
            if name not in saved or saved[name].shape != value.shape:
                raise UsageError(
                    f"The checkpoint in {self.path} does not fit: {name} has another shape. "
                    "The environment's spaces or the network's code have changed since it was saved."
                )

    def is_finite(self) -> bool:
        """Users' own objects are left out: they may hold an infinity on purpose."""
        return all(
            np.isfinite(value).all()
            for name, value in self.tensors.items()
            if name.endswith(("network/parameters", "normaliser/moments"))
        )


def _of_environment(tensors: Tensors) -> Tensors:
    return {ENVIRONMENT: tensors[ENVIRONMENT]} if ENVIRONMENT in tensors else {}


class _Kept(msgspec.Struct, array_like=True):
    episodes: int
    score: float | None
    scored_episodes: int = RECENT_EPISODES  # as it was in formats 1 to 3


class _Description(msgspec.Struct):
    settings: str | dict[str, Any]  # YAML, or in format 1 the tree itself
    kept: dict[str, _Kept]
    seconds: float
    log_sizes: dict[str, int]
    spaces: str | None = None


def _checksum(description: str, tensors: Tensors) -> str:
    crc = google_crc32c.value(description.encode())
    for name in sorted(tensors):
        crc = google_crc32c.extend(crc, name.encode() + tensors[name].tobytes())
    return str(crc)


def write_checkpoint(checkpoint: Checkpoint) -> None:
    tensors = dict(checkpoint.tensors)
    for label, policy in checkpoint.kept.items():
        tensors |= under(f"kept/{label}", policy.tensors)
    description = _Description(
        to_yaml(checkpoint.settings),
        {label: _Kept(*one[:3]) for label, one in checkpoint.kept.items()},
        checkpoint.seconds,
        checkpoint.log_sizes,
        checkpoint.spaces,
    )
    text = msgspec.json.encode(description).decode()
    metadata = {
        "pgrun_format": str(FORMAT),
        "description": text,
        "crc32c": _checksum(text, tensors),
    }
    path = checkpoint.path / CHECKPOINT
    write_whole(path, safetensors.numpy.save(tensors, metadata), durable=path.exists())


def read_checkpoint(folder: Path) -> Checkpoint:
    path = folder / CHECKPOINT
    if not path.exists():
        raise UsageError(f"{folder} has no checkpoint yet.")
    try:
        with safetensors.safe_open(path, "numpy") as file:
            metadata = file.metadata() or {}
            if "pgrun_format" not in metadata:
                raise UsageError(f"{path} was not written by pgrun.")
            refuse_newer(path, int(metadata["pgrun_format"]))
            tensors = {name: file.get_tensor(name) for name in file.keys()}  # noqa: SIM118
        if _checksum(metadata["description"], tensors) != metadata["crc32c"]:
            raise ValueError("its checksum does not match")
        description = msgspec.json.decode(metadata["description"], type=_Description)
        saved = description.settings
        tree = from_yaml(saved) if isinstance(saved, str) else saved
    except (
        safetensors.SafetensorError,
        msgspec.DecodeError,
        ValueError,
        KeyError,
        TypeError,
    ) as error:
        raise UsageError(
            f"{path} is damaged ({error}). Restore it, or delete it and {SUMMARY} to train that run anew."
        ) from None

    settings = parse_settings(tree)
    if not isinstance(saved, str):
        recover_format_1(settings, folder)
    if int(metadata["pgrun_format"]) < 4:
        _migrate(tensors, list(description.kept))
    kept = {label: KeptPolicy._make((*astuple(one), {})) for label, one in description.kept.items()}
    for name in [name for name in tensors if name.startswith("kept/")]:
        _, label, own_name = name.split("/", 2)
        kept[label].tensors[own_name] = tensors.pop(name)
    return Checkpoint(
        folder,
        settings,
        tensors,
        int(tensors["tally/counts"][0]),
        kept,
        description.seconds,
        description.spaces,
        description.log_sizes,
    )


def _migrate(tensors: Tensors, labels: Sequence[str]) -> None:
    """Formats 1 to 3 kept only the last state of the environment, and three rows of moments."""
    for name in [name for name in tensors if name.endswith("/moments")]:
        tensors[name] = np.pad(tensors[name], [(0, 1), (0, 0)])
    for label in labels:
        tensors |= under(f"kept/{label}", _of_environment(tensors))
    tensors["tally/opening"] = np.zeros(3)  # unknown
    tensors.pop("tally/recent", None)  # `logs.with_ledger` has what takes its place


def rows_of(state: Mapping[str, Any], rows: np.ndarray) -> list[Tensors]:
    """Copies of some runs' parts of a population's state."""
    return [
        {name: np.array(array[row], order="C") for name, array in state.items()} for row in rows
    ]


def merge_rows(fresh: Mapping[str, Any], saved: Sequence[Checkpoint | None]) -> Tensors:
    """A population's state: from each run's checkpoint where it has one, else as in `fresh`."""
    rows = rows_of(fresh, np.arange(len(saved)))
    for row, checkpoint in enumerate(saved):
        if checkpoint:
            checkpoint.check_fit(within("policy", rows[row]))
            rows[row] = checkpoint.tensors
    return {name: _stack([row[name] for row in rows]) for name in rows[0]}


def _stack(arrays: list[np.ndarray]) -> np.ndarray:
    """Tables that grow with the longest episode differ in width. Zeros fill them out."""
    shape = tuple(map(max, zip(*(array.shape for array in arrays), strict=True)))
    stacked = np.zeros((len(arrays), *shape), arrays[0].dtype)
    for row, array in enumerate(arrays):
        stacked[row, ...][tuple(slice(size) for size in array.shape)] = array
    return stacked


def _mid_training(policies: Sequence[KeptPolicy]) -> KeptPolicy:
    """The last policy before the score first got halfway from its lowest to its highest."""
    scored = [(one.score, one) for one in policies if one.score is not None]
    if not scored:
        return policies[0]
    halfway = (min(score for score, _ in scored) + max(score for score, _ in scored)) / 2
    first_past = next(index for index, (score, _) in enumerate(scored) if score >= halfway)
    return scored[max(first_past - 1, 0)][1]


def recover_format_1(settings: Settings, folder: Path) -> None:
    """Put back, from config.yaml, the arguments that format 1 saved wrongly as JSON.

    Users' code could also edit a list or a mapping before it was saved, but no single value.
    """

    def all_kwargs(of: Settings) -> list[dict[str, Any]]:
        return [of.env.kwargs, *(part.kwargs for part in (*of.plugins, *of.env.wrappers))]

    if not any(all_kwargs(settings)) or not (folder / CONFIG).exists():
        return
    for saved, typed in zip(all_kwargs(settings), all_kwargs(read_settings(folder)), strict=False):
        for name in saved.keys() & typed.keys():
            was_editable = isinstance(typed[name], list | dict)
            if was_editable or msgspec.json.encode(typed[name]) == msgspec.json.encode(saved[name]):
                saved[name] = typed[name]
