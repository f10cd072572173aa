"""A user's own `torch.nn.Module` as the network. It serves a population of one."""

import contextlib
import copy
import math

import numpy as np
import torch
from torch import Tensor, nn

from pgrun.errors import UsageError
from pgrun.kernels.segments import Segments
from pgrun.policy.parameters import copy_into
from pgrun.policy.steps_last import steps_last
from pgrun.state import State


class ModuleNetwork:
    """Gives a module the interface of `Mlp`.

    The module stays in eval mode, so that learning scores the very distribution that acted:
    dropout is off, and batch norm keeps its stored statistics.
    """

    def __init__(self, module: nn.Module, observation_shape: tuple[int, ...], outputs: int) -> None:
        self._module = nn.Sequential(nn.Unflatten(1, observation_shape), module).eval()
        self._trained = {n: p for n, p in self._module.named_parameters() if p.requires_grad}
        self.size = sum(parameter.numel() for parameter in self._trained.values())
        self._is_recurrent = any(isinstance(layer, nn.RNNBase) for layer in module.modules())
        self.columns = np.arange(self.size)
        if not self.size:
            raise UsageError(f"{type(module).__name__} has no parameters to train.")
        with torch.no_grad():
            shape = tuple(self._module(torch.zeros(2, math.prod(observation_shape))).shape)
        if shape != (2, outputs):
            raise UsageError(
                f"{type(module).__name__} must return [batch, num_outputs]: "
                f"for a batch of 2 that is {(2, outputs)}, but it returned {shape}."
            )

    def initial(self) -> np.ndarray:
        return nn.utils.parameters_to_vector(self._trained.values()).detach().numpy()

    def __call__(
        self, parameters: Tensor, inputs: Tensor, runs: Segments, known: Tensor | None = None
    ) -> Tensor:
        pieces = parameters[0, : self.size].split([p.numel() for p in self._trained.values()])
        named = {
            name: piece.view_as(parameter)
            for (name, parameter), piece in zip(self._trained.items(), pieces, strict=True)
        }
        fixed = {name: value.to(inputs.device) for name, value in self._fixed().items()}
        # cuDNN will not differentiate a recurrent layer in eval mode.
        with (
            torch.backends.cudnn.flags(enabled=False)
            if self._is_recurrent
            else contextlib.nullcontext()
        ):
            return steps_last(torch.func.functional_call(self._module, named | fixed, inputs))

    def as_module(self, compact_parameters: Tensor) -> nn.Module:
        module = copy.deepcopy(self._module)
        trained = [module.get_parameter(name) for name in self._trained]
        copy_into(trained, compact_parameters)
        return module

    def _fixed(self) -> dict[str, Tensor]:
        tensors = (*self._module.named_parameters(), *self._module.named_buffers())
        return {name: value.detach() for name, value in tensors if name not in self._trained}

    def state(self) -> State:
        return {name: value[None] for name, value in self._fixed().items()}

    def load_state(self, state: State) -> None:
        for name, value in self._fixed().items():
            value.copy_(state[name][0])
