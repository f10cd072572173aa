"""Users' own classes, named by `_target_`: seeding them and saving their state."""

from typing import Any

import torch
from torch import Tensor, nn

from pgrun.config.imports import instantiate
from pgrun.config.schema import Plugin
from pgrun.kernels.randomness import USER_CALLS, USER_SETUP
from pgrun.state import State, under, within
from pgrun.system.generators import seed_plugin


class UserObject:
    """One run's instance of a user's baseline or loss.

    Its state is its attributes that are modules, optimisers, tensors or numbers.
    """

    def __init__(self, plugin: Plugin, seed: int, device: str, *arguments: Any) -> None:
        self._seed, self.device, self._batches, self._calls = seed, device, 0, 0
        seed_plugin(seed, USER_SETUP)
        self.instance = instantiate(plugin, *arguments)
        for value in self._attributes().values():
            if isinstance(value, nn.Module):
                value.to(device)
            elif isinstance(value, Tensor):
                value.data = value.to(device)

    def call(self, method: str, *arguments: Any) -> Any:
        self._calls += 1
        seed_plugin(self._seed, USER_CALLS, (self._batches << 24) + self._calls)
        return getattr(self.instance, method)(*arguments)

    def next_batch(self) -> None:
        """Calls are numbered within a batch, so that a batch played again gets the same seeds."""
        self._batches, self._calls = self._batches + 1, 0

    def _attributes(self) -> dict[str, Any]:
        itself = {"self": self.instance} if isinstance(self.instance, nn.Module) else {}
        return itself | vars(self.instance)

    def state(self) -> State:
        state: dict[str, Tensor] = {"batches": torch.tensor(self._batches)}
        for name, value in self._attributes().items():
            if isinstance(value, nn.Module):
                state |= under(f"module/{name}", value.state_dict())
            elif isinstance(value, torch.optim.Optimizer):
                for index, slots in value.state_dict()["state"].items():
                    tensors = {k: v for k, v in slots.items() if isinstance(v, Tensor)}
                    state |= under(f"optimiser/{name}/{index}", tensors)
                rates = [float(group["lr"]) for group in value.param_groups]
                state[f"rates/{name}"] = torch.tensor(rates, dtype=torch.float64)
            elif isinstance(value, Tensor):
                state[f"tensor/{name}"] = value
            elif isinstance(value, int | float):
                kind = torch.float64 if isinstance(value, float) else None
                state[f"number/{name}"] = torch.tensor(value, dtype=kind)
        return {name: value.detach().cpu().numpy()[None] for name, value in state.items()}

    def load_state(self, state: State) -> None:
        saved = {name: torch.tensor(value[0]) for name, value in state.items()}
        self._batches = int(saved["batches"])
        for name, value in self._attributes().items():
            if isinstance(value, nn.Module):
                value.load_state_dict(within(f"module/{name}", saved))
            elif isinstance(value, torch.optim.Optimizer):
                slots = within(f"optimiser/{name}", saved)
                indices = {key.partition("/")[0] for key in slots}
                by_index = {int(index): within(index, slots) for index in indices}
                value.load_state_dict(value.state_dict() | {"state": by_index})
                for group, rate in zip(
                    value.param_groups, saved[f"rates/{name}"].tolist(), strict=True
                ):
                    group["lr"] = rate
        for name, tensor in within("tensor", saved).items():
            current = getattr(self.instance, name, None)
            if isinstance(current, Tensor) and current.requires_grad:
                current.data = tensor.to(current.device)  # an optimiser may hold this very tensor
            else:
                setattr(self.instance, name, tensor.to(self.device))
        for name, number in within("number", saved).items():
            setattr(self.instance, name, number.item())
