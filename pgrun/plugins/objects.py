"""One run's instance of a user's baseline, weights or loss term: making, seeding and saving it."""

import contextlib
import os
import sys
from collections import deque
from enum import Enum
from itertools import chain, repeat
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from pgrun.config.schema import Plugin
from pgrun.kernels.randomness import USER_CALLS, USER_SETUP
from pgrun.messages import UsageError, notify
from pgrun.plugins.generators import seed_plugin
from pgrun.plugins.imports import instantiate
from pgrun.plugins.packing import UnsavableError, pack, unpack
from pgrun.state import State, within


class UserObject:
    def __init__(self, plugin: Plugin, seed: int, device: str, *arguments: Any) -> None:
        self._seed, self.device, self._batches, self._calls = seed, device, 0, 0
        seed_plugin(seed, USER_SETUP)
        with self._on_device():
            self.instance = instantiate(plugin, *arguments)
        if isinstance(self.instance, nn.Module):  # which may have loaded some of its parts
            self.instance.to(device)
        self._name = type(self.instance).__name__
        self.state()  # to name what cannot be saved before any training

    def call(self, method: str, *arguments: Any) -> Any:
        self._calls += 1
        seed_plugin(self._seed, USER_CALLS, (self._batches << 24) + self._calls)
        with self._on_device():
            return getattr(self.instance, method)(*arguments)

    def _on_device(self) -> Any:
        """Within it, new tensors and modules are on the run's device."""
        return contextlib.nullcontext() if self.device == "cpu" else torch.device(self.device)

    def next_batch(self) -> None:
        """Calls are numbered within a batch, so that a batch played again gets the same seeds."""
        self._batches, self._calls = self._batches + 1, 0

    def state(self) -> State:
        unsavable: list[str] = []
        packed = pack(captured(self.instance, self._name, unsavable), self.device)
        if unsavable:
            notify(
                f"A checkpoint cannot hold {', '.join(unsavable[:5])}, which a resume would "
                f"reset. To choose what is saved, give {self._name} state_dict and load_state_dict."
            )
        return {"batches": np.array([self._batches]), "state": packed[None]}

    def load_state(self, state: State) -> None:
        self._batches = int(state["batches"][0])
        if "state" in state:
            restored(self.instance, unpack(state["state"][0], self.device), self._name)
        else:
            load_format_1(self.instance, state, self.device)


# A value that `packing` cannot store as it is becomes a dict with one of these keys.
_MARKS = _STATE_DICT, _ATTRIBUTES, _ENTRIES, _ITEMS, _MEMBER, _LEFT = [
    f"pgrun:{mark}" for mark in ("state_dict", "attributes", "entries", "items", "member", "left")
]
_CONSTANTS = (torch.device, torch.dtype, np.dtype, os.PathLike, range, type(os))
_MODULE_PARTS = ("_parameters", "_buffers", "_modules")


def captured(value: Any, path: str, unsavable: list[str], ancestors: tuple[int, ...] = ()) -> Any:
    """`unsavable` gets the paths of what could not be captured."""

    def part(item: Any, name: str) -> Any:
        return captured(item, path + name, unsavable, (*ancestors, id(value)))

    is_code = callable(value) and (isinstance(value, type) or hasattr(value, "__name__"))
    if is_code or id(value) in ancestors or isinstance(value, _CONSTANTS):
        return {_LEFT: True}
    if isinstance(value, Enum):
        return {_MEMBER: value.name}
    if _is_savable(value):
        return value
    if isinstance(value, dict) and _is_savable(list(value)):
        return {_ENTRIES: {key: part(item, f"[{key!r}]") for key, item in value.items()}}
    if isinstance(value, list | tuple | deque):
        return {_ITEMS: [part(item, f"[{index}]") for index, item in enumerate(value)]}
    if _has_own_state_dict(value):
        if _is_savable(state := value.state_dict()):
            return {_STATE_DICT: state}
    elif (attributes := _attributes(value)) is not None:
        return {_ATTRIBUTES: {name: part(item, f".{name}") for name, item in attributes.items()}}
    unsavable.append(path)
    return {_LEFT: True}


def _is_savable(value: Any) -> bool:
    try:
        pack(value)
    except (UnsavableError, RecursionError):
        return False
    return True


def _has_own_state_dict(value: Any) -> bool:
    """A module's inherited one would miss its plain attributes."""
    method = getattr(type(value), "state_dict", nn.Module.state_dict)
    return method is not nn.Module.state_dict and hasattr(value, "load_state_dict")


def _attributes(value: Any) -> dict[str, Any] | None:
    """Only those of users' classes and torch's modules: a file or a logger has some too."""
    home = type(value).__module__.partition(".")[0]
    if home in sys.stdlib_module_names and home not in ("__main__", "types"):
        return None
    if not isinstance(value, nn.Module):
        return getattr(value, "__dict__", None)
    torchs_own = vars(value).keys() if home == "torch" else vars(nn.Module()).keys()
    return {k: v for k, v in vars(value).items() if k in _MODULE_PARTS or k not in torchs_own}


def restored(current: Any, saved: Any, path: str) -> Any:
    """Objects and trained tensors change in place, since an optimiser may hold them."""
    if isinstance(saved, Tensor):
        if not (isinstance(current, Tensor) and current.requires_grad):
            return saved
        current.data = saved.to(current.device)
        return current
    if isinstance(saved, dict) and len(saved) == 1 and next(iter(saved)) in _MARKS:
        return _restored_object(current, *next(iter(saved.items())), path)
    # Into the present collections, which may hold trained tensors or be of the user's own class.
    if isinstance(saved, dict) and isinstance(current, dict):
        return _restored_object(current, _ENTRIES, saved, path)
    if isinstance(saved, list | tuple | deque) and isinstance(current, list | tuple | deque):
        return _restored_object(current, _ITEMS, saved, path)
    return saved


def _restored_object(current: Any, mark: str, saved: Any, path: str) -> Any:
    if mark == _LEFT:
        return current
    if current is None:
        raise UsageError(
            f"{path} holds an object that was made during training, so it cannot be restored. "
            "Make it in __init__, or give your class state_dict and load_state_dict."
        )
    if mark == _MEMBER:
        return type(current)[saved]
    if mark == _STATE_DICT:
        current.load_state_dict(saved)
    elif mark == _ATTRIBUTES:
        own = vars(current)
        own |= {k: restored(own.get(k), v, f"{path}.{k}") for k, v in saved.items()}
    elif mark == _ENTRIES:
        entries = {k: restored(current.get(k), v, f"{path}[{k!r}]") for k, v in saved.items()}
        current.clear()
        for key, value in entries.items():
            current[key] = value
    else:
        pairs = enumerate(zip(chain(current, repeat(None)), saved, strict=False))
        items = [restored(now, then, f"{path}[{index}]") for index, (now, then) in pairs]
        if isinstance(current, tuple):
            return getattr(current, "_make", tuple)(items)
        current.clear()
        current.extend(items)
    return current


def load_format_1(instance: Any, state: State, device: str) -> None:
    """Format 1 held the object's modules, optimisers, tensors and numbers, each under its name."""
    saved = {name: torch.tensor(value[0]) for name, value in state.items()}
    for name, value in ({"self": instance} | vars(instance)).items():
        if isinstance(value, nn.Module):
            late = value.load_state_dict(tensors := within(f"module/{name}", saved), strict=False)
            for key in late.unexpected_keys:
                owner, _, buffer = key.rpartition(".")
                value.get_submodule(owner).register_buffer(buffer, tensors[key].to(device))
        elif isinstance(value, torch.optim.Optimizer):
            slots = within(f"optimiser/{name}", saved)
            by_index = {int(i): within(i, slots) for i in {key.partition("/")[0] for key in slots}}
            value.load_state_dict(value.state_dict() | {"state": by_index})
            for group, rate in zip(
                value.param_groups, saved[f"rates/{name}"].tolist(), strict=True
            ):
                group["lr"] = rate
    for name, tensor in within("tensor", saved).items():
        setattr(instance, name, restored(getattr(instance, name, None), tensor.to(device), name))
    for name, number in within("number", saved).items():
        setattr(instance, name, number.item())
