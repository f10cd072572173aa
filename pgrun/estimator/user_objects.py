"""One run's instance of a user's baseline or loss term: making it, seeding it and saving it."""

from typing import Any

import numpy as np
from torch import Tensor, nn

from pgrun.config.imports import instantiate
from pgrun.config.schema import Plugin
from pgrun.estimator.user_state import captured, load_format_1, restored
from pgrun.kernels.randomness import USER_CALLS, USER_SETUP
from pgrun.state import State
from pgrun.system.generators import seed_plugin
from pgrun.system.notices import notify
from pgrun.system.packing import pack, unpack


class UserObject:
    def __init__(self, plugin: Plugin, seed: int, device: str, *arguments: Any) -> None:
        self._seed, self.device, self._batches, self._calls = seed, device, 0, 0
        seed_plugin(seed, USER_SETUP)
        self.instance = instantiate(plugin, *arguments)
        for value in (self.instance, *getattr(self.instance, "__dict__", {}).values()):
            if isinstance(value, nn.Module):
                value.to(device)
            elif isinstance(value, Tensor):
                value.data = value.to(device)
        self._name = type(self.instance).__name__
        self.state()  # to name what cannot be saved before any training

    def call(self, method: str, *arguments: Any) -> Any:
        self._calls += 1
        seed_plugin(self._seed, USER_CALLS, (self._batches << 24) + self._calls)
        return getattr(self.instance, method)(*arguments)

    def next_batch(self) -> None:
        """Calls are numbered within a batch, so that a batch played again gets the same seeds."""
        self._batches, self._calls = self._batches + 1, 0

    def state(self) -> State:
        unsavable: list[str] = []
        packed = pack(captured(self.instance, self._name, unsavable))
        if unsavable:
            notify(
                f"A checkpoint cannot hold {', '.join(unsavable[:5])}, which a resume would "
                f"reset. To choose what is saved, give {self._name} state_dict and load_state_dict."
            )
        return {"batches": np.array([self._batches]), "state": packed[None]}

    def load_state(self, state: State) -> None:
        self._batches = int(state["batches"][0])
        if "state" in state:
            restored(self.instance, unpack(state["state"][0]), self._name, self.device)
        else:
            load_format_1(self.instance, state, self.device)
