"""Networks that torch runs and differentiates, on the CPU or a GPU."""

import abc
import contextlib
import copy
import math

import numpy as np
import torch
from torch import Tensor, nn

from pgrun.errors import UsageError
from pgrun.kernels.each import Layout, add_rows
from pgrun.policy.network import Forward, Network
from pgrun.state import State, under


class TorchNetwork(Network):
    """`tensors` are the device's copy of the parameters, in order and without the constants."""

    def __init__(
        self, tensors: list[Tensor], initial: np.ndarray, outputs: int, constants: int
    ) -> None:
        size = initial.shape[1]
        super().__init__(initial, np.arange(size), outputs, constants)
        self._tensors, self._device = tensors, tensors[0].device
        self._trained, self._constant = slice(size - constants), slice(size - constants, size)

    @abc.abstractmethod
    def compute(self, inputs: Tensor, layout: Layout) -> Tensor:
        """The outputs, from `tensors`."""

    def frozen(self) -> Forward:
        copy_into(self._tensors, self.parameters[:, self._trained])

        def forward(inputs: np.ndarray, layout: Layout) -> np.ndarray:
            with torch.no_grad():
                outputs = self.compute(torch.as_tensor(inputs, device=self._device), layout)
            return self._with_constants(outputs, self.parameters, layout)

        return forward

    def _with_constants(
        self, outputs: Tensor, parameters: np.ndarray, layout: Layout
    ) -> np.ndarray:
        parts = [outputs.cpu().numpy()]
        if self.constants:
            parts.append(parameters[:, self._constant].repeat(layout.steps, 0))
        return np.concatenate(parts, axis=1, dtype=np.float32)

    def forward(self, inputs: np.ndarray, layout: Layout) -> np.ndarray:
        return self.frozen()(inputs, layout)

    def vjp(self, inputs: np.ndarray, layout: Layout, slopes: np.ndarray) -> np.ndarray:
        copy_into(self._tensors, self.parameters[:, self._trained])
        outputs = self.compute(torch.as_tensor(inputs, device=self._device), layout)
        runs, computed = len(self.parameters), outputs.shape[1]
        own = torch.as_tensor(slopes[:, :computed], device=self._device)
        parts = torch.autograd.grad(outputs, self._tensors, own, materialize_grads=True)
        gradient = np.zeros(self.parameters.shape, np.float32)
        gradient[:, self._trained] = (
            torch.cat([p.reshape(runs, -1) for p in parts], 1).cpu().numpy()
        )
        sums = add_rows(layout, slopes, np.zeros((runs, slopes.shape[1]), np.float32))
        gradient[:, self._constant] = sums[:, computed:]
        return gradient

    def jvp(self, inputs: np.ndarray, layout: Layout, direction: np.ndarray) -> np.ndarray:
        """Jᵀu is linear in u, so differentiating vᵀJᵀu by u gives Jv."""
        copy_into(self._tensors, self.parameters[:, self._trained])
        outputs = self.compute(torch.as_tensor(inputs, device=self._device), layout)
        u = torch.zeros_like(outputs).requires_grad_()
        parts = torch.autograd.grad(
            outputs, self._tensors, u, create_graph=True, materialize_grads=True
        )
        pulled_back = torch.cat([part.reshape(len(direction), -1) for part in parts], 1)
        v = torch.as_tensor(direction[:, self._trained], device=self._device)
        return self._with_constants(torch.autograd.grad(pulled_back, u, v)[0], direction, layout)


class UserNetwork(TorchNetwork):
    """A user's own module, for a population of one.

    It stays in eval mode, so that learning scores the very distribution that acted: dropout is off,
    and batch norm keeps its stored statistics.
    """

    def __init__(
        self,
        module: nn.Module,
        input_shape: tuple[int, ...],
        outputs: int,
        constants: np.ndarray,
        device: str,
    ) -> None:
        self._module = nn.Sequential(nn.Unflatten(1, input_shape), module).eval()
        self._is_recurrent = any(isinstance(layer, nn.RNNBase) for layer in module.modules())
        with torch.no_grad():
            shape = tuple(self._module(torch.zeros(2, math.prod(input_shape))).shape)
        if not (trained := [p for p in module.parameters() if p.requires_grad]):
            raise UsageError(f"{type(module).__name__} has no parameters to train.")
        if shape != (2, outputs):
            raise UsageError(
                f"{type(module).__name__} must return [batch, num_outputs]: "
                f"for a batch of 2 that is {(2, outputs)}, but it returned {shape}."
            )
        initial = np.concatenate([*(p.numpy(force=True).ravel() for p in trained), constants])
        self._module.to(device)
        moved: list[Tensor] = [p for p in module.parameters() if p.requires_grad]
        super().__init__(moved, initial[None], outputs, len(constants))

    def compute(self, inputs: Tensor, layout: Layout) -> Tensor:
        # cuDNN will not differentiate a recurrent layer in eval mode.
        without_cudnn = torch.backends.cudnn.flags(enabled=False)
        with without_cudnn if self._is_recurrent else contextlib.nullcontext():
            return self._module(inputs)

    def module(self, run: int) -> nn.Module:
        copy_into(self._tensors, self.parameters[:, self._trained])
        return copy.deepcopy(self._module).cpu()

    def _fixed(self) -> dict[str, Tensor]:
        frozen = {n: p for n, p in self._module.named_parameters() if not p.requires_grad}
        return under("fixed", frozen | dict(self._module.named_buffers()))

    def state(self) -> State:
        fixed = {name: value.detach().cpu().numpy()[None] for name, value in self._fixed().items()}
        return super().state() | fixed

    def load_state(self, state: State) -> None:
        super().load_state(state)
        for name, value in self._fixed().items():
            value.detach().copy_(torch.as_tensor(state[name][0]))


@torch.no_grad()
def copy_into(tensors: list[Tensor], parameters: np.ndarray) -> None:
    """From [runs, size]. Each tensor keeps its own storage, as torch.export wants."""
    whole = torch.as_tensor(parameters, device=tensors[0].device)
    parts = whole.split([tensor.numel() // len(whole) for tensor in tensors], dim=1)
    for tensor, part in zip(tensors, parts, strict=True):
        tensor.copy_(part.reshape(tensor.shape))
