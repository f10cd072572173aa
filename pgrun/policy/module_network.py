"""A torch module as the network of a population of one: `net=gru`, `net=conv` or a user's own.

The module is called in one of three ways, which docs/extending.md describes:

    outputs = module(observations)
    outputs, features = module(observations)
    outputs, memory = module(observations, memory)      if it has a `memory_size`
"""

import contextlib
import copy
import inspect
import math
from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from pgrun.kernels.each import Layout
from pgrun.messages import UsageError
from pgrun.policy.torch_network import TorchNetwork, copy_into
from pgrun.state import State, under


class OnFlatInputs(nn.Sequential):
    """An `nn.Unflatten`, then the module."""

    def forward(self, inputs: Tensor, *memory: Tensor) -> Any:
        unflatten, module = self
        return module(unflatten(inputs), *memory)


class ModuleNetwork(TorchNetwork):
    """It stays in eval mode, so that learning scores the very distribution that acted: dropout is
    off, and batch norm keeps its stored statistics.
    """

    def __init__(
        self,
        module: nn.Module,
        input_shape: tuple[int, ...],
        outputs: int,
        constants: np.ndarray,
        device: str,
        is_users: bool,
    ) -> None:
        self._is_users = is_users
        self._module = OnFlatInputs(nn.Unflatten(1, input_shape), module).eval()
        self._has_rnn_layer = any(isinstance(layer, nn.RNNBase) for layer in module.modules())
        self.has_memory = hasattr(module, "memory_size") and (
            len(inspect.signature(module.forward).parameters) > 1
        )
        self._try_out(module, math.prod(input_shape), outputs)
        if not (trained := _trained(module)):
            raise UsageError(f"{type(module).__name__} has no parameters to train.")
        initial = np.concatenate([*(_as_array(p).ravel() for p in trained), constants])
        self._module.to(device)
        super().__init__(_trained(module), initial[None], outputs, len(constants))

    def _try_out(self, module: Any, input_size: int, outputs: int) -> None:
        """One call on two observations, which checks the shapes and finds the cost of a step."""
        self.step_cost = 0

        def count(layer: Any, _: Any, result: Tensor) -> None:
            self.step_cost += layer.weight.numel() * result[0, 0].numel()  # once at each place

        memory = torch.zeros(2, module.memory_size if self.has_memory else 0)
        with torch.no_grad(), contextlib.ExitStack() as hooks:
            for layer in module.modules():
                if isinstance(layer, nn.Conv1d | nn.Conv2d | nn.Conv3d):
                    hooks.enter_context(layer.register_forward_hook(count))
            result = self._module(torch.zeros(2, input_size), *[memory] * self.has_memory)
        self.step_cost += sum(parameter.numel() for parameter in module.parameters())

        parts = result if isinstance(result, tuple) else (result,)
        shapes = [tuple(getattr(part, "shape", ())) for part in parts]
        if self.has_memory:
            self.feature_size = module.memory_size
        elif len(shapes) > 1 and shapes[1]:
            self.feature_size = shapes[1][-1]
        expected = [(2, size) for size in (outputs, self.feature_size) if size]
        if shapes != expected:
            second = " and [batch, memory_size]" * self.has_memory
            raise UsageError(
                f"{type(module).__name__} must return [batch, num_outputs]{second}: for a batch of 2 "
                f"that is {_listed(expected)}, but it returned {_listed(shapes)}."
            )

    def step(
        self, inputs: Tensor, layout: Layout, memory: Tensor | None
    ) -> tuple[Tensor, Tensor | None]:
        if self._is_users:  # whose `images /= 255` would edit the batch
            inputs = inputs.clone()
        with contextlib.ExitStack() as stack:
            if self._device.type != "cpu":  # where only one thread calls the module
                if self._is_users:  # so that their torch.zeros(…) is on it too
                    stack.enter_context(self._device)
                if self._has_rnn_layer:  # which cuDNN will not differentiate in eval mode
                    stack.enter_context(torch.backends.cudnn.flags(enabled=False))
            result = self._module(inputs, memory) if self.has_memory else self._module(inputs)
        return result if self.feature_size else (result, None)

    def compute(self, inputs: Tensor, layout: Layout) -> Tensor:
        if not self.has_memory:
            return self.step(inputs, layout, None)[0]
        # All episodes go through time together. The longest come first, so that those still going
        # are always the first rows.
        order = np.argsort(-layout.lengths, kind="stable")
        t, episodes = np.nonzero(np.arange(layout.lengths.max())[:, None] < layout.lengths[order])
        rows = torch.as_tensor(layout.first_steps[order][episodes] + t, device=self._device)
        memory: Any = inputs.new_zeros(len(order), self.feature_size)
        outputs = []
        for now in inputs[rows].split(np.bincount(t).tolist()):
            output, memory = self.step(
                now, layout, memory[: len(now)] if len(now) < len(memory) else memory
            )
            outputs.append(output)
        return torch.cat(outputs)[rows.argsort()]

    def module(self, run: int) -> nn.Module:
        copy_into(self._tensors, self.parameters[:, self._trained])
        plain = copy.deepcopy(self._module).cpu()
        for parameter in plain.parameters():  # as torch.export wants them
            parameter.data = parameter.data.contiguous()
        return plain

    def _fixed(self) -> dict[str, Tensor]:
        frozen = {n: p for n, p in self._module.named_parameters() if not p.requires_grad}
        return under("fixed", frozen | dict(self._module.named_buffers()))

    def state(self) -> State:
        fixed = self._fixed().items()
        return super().state() | {name: _as_array(value)[None] for name, value in fixed}

    def load_state(self, state: State) -> None:
        super().load_state(state)
        for name, value in self._fixed().items():
            value.detach().copy_(torch.as_tensor(state[name][0]))


def _as_array(tensor: Tensor) -> np.ndarray:
    """NumPy has no bfloat16, but float32 holds each of its values."""
    return (tensor.float() if tensor.dtype == torch.bfloat16 else tensor).numpy(force=True)


def _trained(module: nn.Module) -> list[Tensor]:
    return [parameter for parameter in module.parameters() if parameter.requires_grad]


def _listed(shapes: Sequence[tuple[int, ...]]) -> str:
    return " and ".join(map(str, shapes))
