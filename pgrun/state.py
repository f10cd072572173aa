"""What a checkpoint needs from each part of a population: named arrays with a leading run axis."""

from collections.abc import Mapping
from typing import Protocol

import numpy as np

State = dict[str, np.ndarray]


class Stateful(Protocol):
    def state(self) -> State: ...

    def load_state(self, state: State) -> None: ...


def under[Value](prefix: str, named: Mapping[str, Value]) -> dict[str, Value]:
    return {f"{prefix}/{name}": value for name, value in named.items()}


def within[Value](prefix: str, named: Mapping[str, Value]) -> dict[str, Value]:
    """Undo `under`, dropping the names that belong elsewhere."""
    start = f"{prefix}/"
    return {name[len(start) :]: value for name, value in named.items() if name.startswith(start)}


class Composite:
    """A stateful object that is just its stateful `parts`."""

    parts: Mapping[str, Stateful]

    def state(self) -> State:
        return {
            name: value
            for prefix, part in self.parts.items()
            for name, value in under(prefix, part.state()).items()
        }

    def load_state(self, state: State) -> None:
        for prefix, part in self.parts.items():
            part.load_state(within(prefix, state))
