"""One run's multilayer perceptron: its forward pass, and products with its Jacobian.

Hidden weights are stored [in, out] and the last layer's [out, in], so vector lanes always run along
a padded width. Steps go through in blocks that stay in cache.
"""

from typing import NamedTuple

import numpy as np

from pgrun.kernels.link import inlined
from pgrun.kernels.matmul import IDENTITY, SLOPE, Product, dot_rows, multiply
from pgrun.kernels.simd import LANES, Matrix
from pgrun.policy.network import TABLE_GAIN
from pgrun.policy.normaliser import standardise

# How many inputs a layer has, and that number padded; where they lie in a row of `Mlp.values`; and
# where its weights and biases lie among the parameters.
LAYER = np.dtype([(name, "i8") for name in ("inputs", "width", "column", "weights", "biases")])


class Mlp(NamedTuple):
    """The network's shape, and one thread's room to work in."""

    layers: np.ndarray  # of LAYER, with one more whose inputs are the network's outputs
    is_table: bool
    activation: int
    values: np.ndarray  # flat: a row for each step of a block, with all layers side by side
    changes: np.ndarray  # laid out likewise, for `jvp`
    row_length: int
    block: int  # rows
    transposed: np.ndarray  # the hidden weights as [out, in]
    zeros_then_one: np.ndarray  # LANES zeros. As a constant, it would need products compiled for it


@inlined
def _inputs_of(mlp: Mlp, layer: int) -> Matrix:
    return Matrix(mlp.values, mlp.layers[layer].column, mlp.row_length, 1)


@inlined
def _transpose(matrix: Matrix) -> Matrix:
    return Matrix(matrix.array, matrix.offset, matrix.column_stride, matrix.row_stride)


def _hidden_layers(mlp: Mlp, parameters: np.ndarray, inputs: np.ndarray) -> None:
    """h ← activation(b + h W), layer by layer, for one block of steps."""
    for row in range(len(inputs)):
        for column in range(inputs.shape[1]):
            mlp.values[np.uint64(row * mlp.row_length + column)] = inputs[row, column]
    for index in range(len(mlp.layers) - 2):
        layer, width = mlp.layers[index], mlp.layers[index + 1].width
        multiply(Product(
            out=_inputs_of(mlp, index + 1), start=Matrix(parameters, layer.biases, 0, 1),
            left=_inputs_of(mlp, index), right=Matrix(parameters, layer.weights, width, 1),
            rows=len(inputs), inner=layer.inputs, columns=width, finish=mlp.activation,
        ))  # fmt: skip


@inlined
def _last_layer(mlp: Mlp, parameters: np.ndarray, outputs: np.ndarray, adds: bool) -> None:
    """outputs = b + h W, or with `adds`, outputs += h W."""
    last, computed = mlp.layers[-2], mlp.layers[-1].inputs
    hidden = _inputs_of(mlp, len(mlp.layers) - 2)
    weights = Matrix(parameters, last.weights, last.width, 1)
    for row in range(len(outputs)):
        for unit in range(outputs.shape[1]):
            value = outputs[row, unit] if adds else parameters[last.biases + unit]
            if unit < computed:  # a constant is a bias with no weights
                value += dot_rows(hidden, row, weights, unit, last.width)
            outputs[row, unit] = value


def _look_up(mlp: Mlp, parameters: np.ndarray, inputs: np.ndarray, outputs: np.ndarray) -> None:
    """A table: outputs = b + gain × the state's column of W."""
    layer = mlp.layers[0]
    for row in range(len(inputs)):
        for unit in range(outputs.shape[1]):
            outputs[row, unit] = parameters[layer.biases + unit]
            if unit < mlp.layers[1].inputs:
                outputs[row, unit] += (
                    TABLE_GAIN * parameters[unit * layer.width + int(inputs[row, 0])]
                )


def _add_to_table(mlp: Mlp, inputs: np.ndarray, slopes: np.ndarray, gradient: np.ndarray) -> None:
    layer = mlp.layers[0]
    for row in range(len(inputs)):
        for unit in range(slopes.shape[1]):
            gradient[layer.biases + unit] += slopes[row, unit]
            if unit < mlp.layers[1].inputs:
                gradient[unit * layer.width + int(inputs[row, 0])] += TABLE_GAIN * slopes[row, unit]


@inlined
def forward(mlp: Mlp, parameters: np.ndarray, inputs: np.ndarray, outputs: np.ndarray) -> None:
    if mlp.is_table:
        return _look_up(mlp, parameters, inputs, outputs)
    for start in range(0, len(inputs), mlp.block):
        _hidden_layers(mlp, parameters, inputs[start : start + mlp.block])
        _last_layer(mlp, parameters, outputs[start : start + mlp.block], False)


def jvp(
    mlp: Mlp, parameters: np.ndarray, inputs: np.ndarray, direction: np.ndarray, outputs: np.ndarray
) -> None:
    """Each layer changes by dh′ = activation′(h′) (db + h dW + dh W)."""
    if mlp.is_table:
        return _look_up(mlp, direction, inputs, outputs)
    hidden_layers = len(mlp.layers) - 2
    for start in range(0, len(inputs), mlp.block):
        block = outputs[start : start + mlp.block]
        _hidden_layers(mlp, parameters, inputs[start : start + mlp.block])
        _last_layer(mlp, direction, block, False)
        # First db + h dW for every layer, since dh then takes the place of h.
        for is_second in range(2):
            for index in range(hidden_layers):
                layer, above = mlp.layers[index], mlp.layers[index + 1]
                direct = Matrix(mlp.changes, above.column, mlp.row_length, 1)
                multiply(Product(
                    out=_inputs_of(mlp, index + 1) if is_second else direct,
                    start=direct if is_second else Matrix(direction, layer.biases, 0, 1),
                    left=_inputs_of(mlp, index),
                    right=Matrix(parameters if is_second else direction, layer.weights, above.width, 1),
                    rows=len(block), inner=0 if is_second and not index else layer.inputs,
                    columns=above.width, finish=mlp.activation + SLOPE if is_second else IDENTITY,
                ))  # fmt: skip
        if hidden_layers:  # the inputs themselves do not change
            _last_layer(mlp, parameters, block, True)


def _transpose_weights(mlp: Mlp, parameters: np.ndarray) -> None:
    for index in range(1, len(mlp.layers) - 2):
        layer, units = mlp.layers[index], mlp.layers[index + 1].width
        start, inputs, width = layer.weights, layer.inputs, layer.width
        for band in range(0, inputs, LANES):
            for j in range(units):
                for i in range(band, min(band + LANES, inputs)):
                    weight = parameters[np.uint64(start + i * units + j)]
                    mlp.transposed[np.uint64(start + j * width + i)] = weight


def _add_product(
    out: Matrix, left: Matrix, right: Matrix, rows: int, inner: int, columns: int
) -> None:
    multiply(Product(out, out, left, right, rows, inner, columns, IDENTITY))


def _backward(mlp: Mlp, parameters: np.ndarray, slopes: np.ndarray, gradient: np.ndarray) -> None:
    """From the last layer down, replace each layer's inputs h by the slope δ before their activation."""
    steps, last = len(slopes), len(mlp.layers) - 2
    biases, column = mlp.layers[last].biases, mlp.layers[-1].column
    for unit in range(slopes.shape[1]):
        total = gradient[biases + unit]
        for row in range(steps):
            mlp.values[np.uint64(row * mlp.row_length + column + unit)] = slopes[row, unit]
            total += slopes[row, unit]
        gradient[biases + unit] = total

    for index in range(last, -1, -1):
        layer, above = mlp.layers[index], mlp.layers[index + 1]
        h, delta = _inputs_of(mlp, index), _inputs_of(mlp, index + 1)
        if index == last:  # ∇Wᵀ += δᵀ h
            out = Matrix(gradient, layer.weights, layer.width, 1)
            _add_product(out, _transpose(delta), h, above.inputs, steps, layer.width)
        else:  # ∇W += hᵀ δ, and ∇b += Σ δ
            out = Matrix(gradient, layer.weights, above.width, 1)
            _add_product(out, _transpose(h), delta, layer.inputs, steps, above.width)
            out = Matrix(gradient, layer.biases, 0, 1)
            _add_product(out, Matrix(mlp.zeros_then_one, LANES, 0, 0), delta, 1, steps, above.width)
        if index > 0:  # δ ← activation′(h) δ Wᵀ
            weights = parameters if index == last else mlp.transposed
            multiply(Product(
                out=h, start=Matrix(mlp.zeros_then_one, 0, 0, 0),
                left=delta, right=Matrix(weights, layer.weights, layer.width, 1),
                rows=steps, inner=above.inputs, columns=layer.width, finish=mlp.activation + SLOPE,
            ))  # fmt: skip


def vjp(
    mlp: Mlp, parameters: np.ndarray, inputs: np.ndarray, slopes: np.ndarray, gradient: np.ndarray
) -> None:
    """Add to `gradient`. Computing the hidden values again is faster than fetching them from memory."""
    if mlp.is_table:
        return _add_to_table(mlp, inputs, slopes, gradient)
    _transpose_weights(mlp, parameters)
    for start in range(0, len(inputs), mlp.block):
        _hidden_layers(mlp, parameters, inputs[start : start + mlp.block])
        _backward(mlp, parameters, slopes[start : start + mlp.block], gradient)


MOST_AT_ONCE = 32  # observations


class CompiledPolicy(NamedTuple):
    mlp: Mlp
    parameters: np.ndarray  # [runs, size]
    shift: np.ndarray  # the normaliser's
    scale: np.ndarray
    inputs: np.ndarray  # room for standardised observations


@inlined
def outputs_for(policy: CompiledPolicy, run: int, seen: np.ndarray, outputs: np.ndarray) -> None:
    if policy.shift.size:
        standardise(seen, policy.shift[run], policy.scale[run], policy.inputs)
        seen = policy.inputs[: len(seen)]
    forward(policy.mlp, policy.parameters[run], seen, outputs)
