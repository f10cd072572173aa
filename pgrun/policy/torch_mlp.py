"""The built-in multilayer perceptron in torch, for `net.compiled=false` and the GPU."""

from itertools import pairwise

import numpy as np
import torch
from torch import Tensor, nn

from pgrun.kernels.each import Layout
from pgrun.policy.layers import ACTIVATIONS, dense_layers
from pgrun.policy.network import Architecture
from pgrun.policy.torch_network import TorchNetwork, copy_into


class TorchMlp(TorchNetwork):
    """Each layer of the whole population is one batched product."""

    def __init__(
        self, architecture: Architecture, initial: np.ndarray, constants: int, device: str
    ) -> None:
        self._architecture, self._activation = architecture, ACTIVATIONS[architecture.activation]()
        sizes = list(pairwise(architecture.sizes))
        shapes = [shape for fan_in, units in sizes for shape in ((units, fan_in), (1, units))]
        tensors = [torch.empty(len(initial), *s, device=device).requires_grad_() for s in shapes]
        self._layers = list(zip(tensors[::2], tensors[1::2], strict=True))
        super().__init__(tensors, initial, architecture.sizes[-1], constants)
        self.step_cost = initial.shape[1]

    def compute(self, inputs: Tensor, layout: Layout) -> Tensor:
        if len(layout.counts) == 1:
            return self._layers_on(inputs[None])[0]
        steps = layout.steps  # they differ between runs, so each is padded to the most
        is_real = np.arange(steps.max()) < steps[:, None]
        rows = torch.as_tensor(np.flatnonzero(is_real), device=self._device)
        padded = inputs.new_zeros(is_real.size, inputs.shape[1]).index_copy_(0, rows, inputs)
        return (
            self._layers_on(padded.unflatten(0, is_real.shape)).flatten(0, 1).index_select(0, rows)
        )

    def _layers_on(self, values: Tensor) -> Tensor:
        """[runs, steps, inputs] to [runs, steps, outputs]."""
        for index, (weights, biases) in enumerate(self._layers):
            values = torch.baddbmm(
                biases, self._activation(values) if index else values, weights.mT
            )
        return values

    def module(self, run: int) -> nn.Module:
        return as_layers(self._architecture, self.parameters[run])


def as_layers(architecture: Architecture, parameters: np.ndarray) -> nn.Module:
    """One run's network as ordinary layers. Parameters past theirs are ignored."""
    with torch.random.fork_rng(devices=[]):
        module = nn.Sequential(*dense_layers(*architecture)[:-1])
    tensors: list[Tensor] = list(module.parameters())
    copy_into(tensors, parameters[None, : sum(tensor.numel() for tensor in tensors)])
    return module
