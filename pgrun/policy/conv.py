"""`net=conv` on a small board, where a call to torch costs several times its arithmetic.

It learns in torch, and acts in kernels: a convolution is a dense layer on each patch of the picture.
"""

import math
from collections.abc import Callable
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from pgrun.kernels.each import Layout
from pgrun.kernels.link import kernel
from pgrun.kernels.matmul import multiply
from pgrun.kernels.simd import IDENTITY, LANES, RELU, TANH, Product, aligned_zeros, matrix
from pgrun.policy.module_network import ModuleNetwork
from pgrun.policy.network import Act
from pgrun.policy.normaliser import mean_and_variance
from pgrun.policy.torch_network import copy_into

Layer = Callable[[np.ndarray], np.ndarray]


@kernel
def _affine(inputs: np.ndarray, table: np.ndarray, finish: int, outputs: np.ndarray) -> None:
    """The table's first row holds the biases."""
    (rows, inner), width = inputs.shape, table.shape[1]
    out, left = matrix(outputs, 0, width, 1), matrix(inputs, 0, inner, 1)
    biases, weights = matrix(table, 0, 0, 1), matrix(table, width, width, 1)
    multiply(Product(out, biases, left, weights, out, rows, inner, width, finish))


@kernel
def _normalise(values: np.ndarray, gains: np.ndarray, biases: np.ndarray, epsilon: float) -> None:
    for row in values:
        mean, variance = mean_and_variance(row)
        scale = 1 / math.sqrt(variance + epsilon)
        for unit in range(len(row)):
            row[unit] = (row[unit] - mean) * scale * gains[unit] + biases[unit]


def _dense(layer: Any, finish: int = IDENTITY, gain: float = 1.0) -> Layer:
    weights, units = layer.weight.flatten(1), len(layer.bias)
    table = aligned_zeros(1 + weights.shape[1], units + -units % LANES)
    table[0, :units] = layer.bias.numpy()
    torch.from_numpy(table[1:, :units]).copy_(weights.T).mul_(gain)

    def apply(inputs: np.ndarray) -> np.ndarray:
        _affine(
            inputs, table, finish, outputs := np.empty((len(inputs), len(table[0])), np.float32)
        )
        return np.ascontiguousarray(outputs[:, :units])

    return apply


def _convolution(layer: Any, places: Tensor, finish: int, gain: float) -> Layer:
    """`places` is a picture of where each of its values lies in a row, counting from 1."""
    patches = nn.functional.unfold(places, layer.kernel_size, 1, layer.padding, layer.stride)
    columns, on_patch = patches[0].T.long().contiguous().numpy(), _dense(layer, finish, gain)

    def apply(inputs: np.ndarray) -> np.ndarray:
        padded = np.zeros((len(inputs), 1 + inputs.shape[1]), np.float32)
        padded[:, 1:] = inputs
        return on_patch(padded.take(columns, 1).reshape(-1, len(columns[0]))).reshape(
            len(inputs), -1
        )

    return apply


class CompiledConv(ModuleNetwork):
    @torch.no_grad()
    def frozen(self) -> Act:
        copy_into(self._tensors, self.parameters[:, self._trained])
        conv: Any = self._module[1]
        finish = TANH if isinstance(conv.dense[2], nn.Tanh) else RELU
        places = conv.pictures(1.0 + torch.arange(conv.image.columns.stop)[None])
        layers, gain = [], 1.0 if conv.scale is None else float(conv.scale)
        for layer in conv.convolutions[::2]:
            layers.append(_convolution(layer, places, finish, gain))
            maps, gain = layer(places).permute(0, 2, 3, 1), 1.0
            places = (1.0 + torch.arange(maps.numel())).view(maps.shape).permute(0, 3, 1, 2)
        layers.append(_dense(conv.dense[0]))
        norm, beside = conv.dense[1], conv.beside and _dense(conv.beside)
        of_norm = norm.weight.numpy(), norm.bias.numpy(), norm.eps
        later = [_dense(layer, finish) for layer in conv.dense[3::2]]
        head, constants = _dense(conv.head, gain=conv.head_gain), self.parameters[:, self._constant]

        def act(inputs: np.ndarray, _: Layout, __: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
            values = inputs
            for layer in layers:
                values = layer(values)
            _normalise(values, *of_norm)
            if beside:
                values += beside(np.delete(inputs, conv.image.columns, 1))
            values = np.tanh(values) if finish == TANH else np.maximum(values, 0)
            for layer in later:
                values = layer(values)
            return np.concatenate([head(values), constants.repeat(len(inputs), 0)], 1), values

        return act
