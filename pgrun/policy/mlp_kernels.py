"""One run's multilayer perceptron: its forward pass, and products with its Jacobian.

Hidden weights are stored [in, out] and the last layer's [out, in], so vector lanes always run along
a padded width. Steps go through in blocks that stay in cache.

`kept` has a row of hidden values for each step, which `forward` writes for the other two to read.
If it has no rows, they compute those values again.
"""

from typing import NamedTuple

import numpy as np

from pgrun.kernels.link import inlined
from pgrun.kernels.matmul import multiply, transposed
from pgrun.kernels.simd import (
    IDENTITY,
    LANES,
    SLOPE,
    SQUARE,
    Matrix,
    Product,
    dot_rows,
    matrix,
    transpose_square,
)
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
    values: np.ndarray  # a row for each step of a block, with all layers side by side
    changes: np.ndarray  # laid out likewise, for `jvp`
    transposed: np.ndarray  # the hidden weights as [out, in]
    one_then_zeros: np.ndarray  # the zeros begin at LANES, and are as many as the widest layer


@inlined
def _inputs_of(mlp: Mlp, values: np.ndarray, layer: int) -> Matrix:
    return matrix(values, mlp.layers[layer].column, values.shape[1], 1)


@inlined
def _hidden_layers(
    mlp: Mlp, parameters: np.ndarray, inputs: np.ndarray, values: np.ndarray
) -> None:
    """h ← activation(b + h W), layer by layer, for one block of steps."""
    for row in range(len(inputs)):
        for column in range(inputs.shape[1]):
            values[row, column] = inputs[row, column]
    for index in range(len(mlp.layers) - 2):
        layer, width = mlp.layers[index], mlp.layers[index + 1].width
        out = _inputs_of(mlp, values, index + 1)
        multiply(Product(
            out, start=matrix(parameters, layer.biases, 0, 1), left=_inputs_of(mlp, values, index),
            right=matrix(parameters, layer.weights, width, 1), activated=out,
            rows=len(inputs), inner=layer.inputs, columns=width, finish=mlp.activation,
        ))  # fmt: skip


@inlined
def _last_layer(
    mlp: Mlp, parameters: np.ndarray, values: np.ndarray, outputs: np.ndarray, adds: bool
) -> None:
    """outputs = b + h W, or with `adds`, outputs += h W."""
    last, computed = mlp.layers[-2], mlp.layers[-1].inputs
    hidden = _inputs_of(mlp, values, len(mlp.layers) - 2)
    weights = matrix(parameters, last.weights, last.width, 1)
    for row in range(len(outputs)):
        for unit in range(outputs.shape[1]):
            value = outputs[row, unit] if adds else parameters[np.uint64(last.biases + unit)]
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
def forward(
    mlp: Mlp, parameters: np.ndarray, inputs: np.ndarray, kept: np.ndarray, outputs: np.ndarray
) -> None:
    if mlp.is_table:
        return _look_up(mlp, parameters, inputs, outputs)
    for start in range(0, len(inputs), len(mlp.values)):
        block = slice(start, start + len(mlp.values))
        hidden = kept[block] if len(kept) else mlp.values
        _hidden_layers(mlp, parameters, inputs[block], hidden)
        _last_layer(mlp, parameters, hidden, outputs[block], False)


def jvp(
    mlp: Mlp,
    parameters: np.ndarray,
    inputs: np.ndarray,
    kept: np.ndarray,
    direction: np.ndarray,
    outputs: np.ndarray,
) -> None:
    """Each layer changes by dh′ = activation′(h′) (db + h dW + dh W)."""
    if mlp.is_table:
        return _look_up(mlp, direction, inputs, outputs)
    for start in range(0, len(inputs), len(mlp.values)):
        block = slice(start, start + len(mlp.values))
        hidden, rows = kept[block] if len(kept) else mlp.values, len(inputs[block])
        if not len(kept):
            _hidden_layers(mlp, parameters, inputs[block], hidden)
        for index in range(len(mlp.layers) - 2):
            layer, width = mlp.layers[index], mlp.layers[index + 1].width
            out, h = _inputs_of(mlp, mlp.changes, index + 1), _inputs_of(mlp, hidden, index + 1)
            multiply(Product(
                out, start=matrix(direction, layer.biases, 0, 1), left=_inputs_of(mlp, hidden, index),
                right=matrix(direction, layer.weights, width, 1), activated=h, rows=rows,
                inner=layer.inputs, columns=width, finish=IDENTITY if index else mlp.activation + SLOPE,
            ))  # fmt: skip
            if index:  # the inputs themselves do not change
                multiply(Product(
                    out, start=out, left=_inputs_of(mlp, mlp.changes, index),
                    right=matrix(parameters, layer.weights, width, 1), activated=h, rows=rows,
                    inner=layer.inputs, columns=width, finish=mlp.activation + SLOPE,
                ))  # fmt: skip
        _last_layer(mlp, direction, hidden, outputs[block], False)
        if len(mlp.layers) > 2:
            _last_layer(mlp, parameters, mlp.changes, outputs[block], True)


@inlined
def _transpose_weights(mlp: Mlp, parameters: np.ndarray) -> None:
    for index in range(1, len(mlp.layers) - 2):
        layer, units = mlp.layers[index], mlp.layers[index + 1].width
        source = matrix(parameters, layer.weights, units, 1)
        target = matrix(mlp.transposed, layer.weights, layer.width, 1)
        for band in range(0, layer.width, LANES):  # a whole cache line of the target at a time
            for column in range(0, units, SQUARE):
                for row in range(band, band + LANES, SQUARE):
                    transpose_square(source, target, row, column)


@inlined
def _add_product(
    out: Matrix, left: Matrix, right: Matrix, rows: int, inner: int, columns: int
) -> None:
    multiply(Product(out, out, left, right, out, rows, inner, columns, IDENTITY))


@inlined
def _backward(
    mlp: Mlp, parameters: np.ndarray, hidden: np.ndarray, slopes: np.ndarray, gradient: np.ndarray
) -> None:
    """From the last layer down, `mlp.values` gets the slope δ before each layer's activation."""
    steps, last = len(slopes), len(mlp.layers) - 2
    biases = mlp.layers[last].biases
    for unit in range(slopes.shape[1]):
        total = gradient[biases + unit]
        for row in range(steps):
            total += slopes[row, unit]
        gradient[biases + unit] = total

    delta, ones = matrix(slopes, 0, slopes.shape[1], 1), matrix(mlp.one_then_zeros, 0, 0, 0)
    for index in range(last, -1, -1):
        layer, above, h = mlp.layers[index], mlp.layers[index + 1], _inputs_of(mlp, hidden, index)
        if index == last:  # ∇Wᵀ += δᵀ h
            out = matrix(gradient, layer.weights, layer.width, 1)
            _add_product(out, transposed(delta), h, above.inputs, steps, layer.width)
        else:  # ∇W += hᵀ δ, and ∇b += Σ δ
            out = matrix(gradient, layer.weights, above.width, 1)
            _add_product(out, transposed(h), delta, layer.inputs, steps, above.width)
            out = matrix(gradient, layer.biases, 0, 1)
            _add_product(out, ones, delta, 1, steps, above.width)
        if index > 0:  # δ ← activation′(h) δ Wᵀ
            weights = parameters if index == last else mlp.transposed
            below = _inputs_of(mlp, mlp.values, index)
            multiply(Product(
                out=below, start=matrix(mlp.one_then_zeros, LANES, 0, 1), left=delta,
                right=matrix(weights, layer.weights, layer.width, 1), activated=h,
                rows=steps, inner=above.inputs, columns=layer.width, finish=mlp.activation + SLOPE,
            ))  # fmt: skip
            delta = below


def vjp(
    mlp: Mlp,
    parameters: np.ndarray,
    inputs: np.ndarray,
    kept: np.ndarray,
    slopes: np.ndarray,
    gradient: np.ndarray,
) -> None:
    for index in range(len(gradient)):
        gradient[index] = 0
    if mlp.is_table:
        return _add_to_table(mlp, inputs, slopes, gradient)
    _transpose_weights(mlp, parameters)
    for start in range(0, len(inputs), len(mlp.values)):
        block = slice(start, start + len(mlp.values))
        hidden = kept[block] if len(kept) else mlp.values
        if not len(kept):
            _hidden_layers(mlp, parameters, inputs[block], hidden)
        _backward(mlp, parameters, hidden, slopes[block], gradient)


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
    forward(policy.mlp, policy.parameters[run], seen, policy.mlp.values[:0], outputs)
