"""The multilayer perceptron's forward pass and vector-Jacobian product, as kernels.

`layers` has a row for each layer and one for the outputs (see `mlp.Mlp`). A row of `scratch` holds
one step's values for all layers side by side. Hidden weights are stored [in, out] and the last
layer's [out, in], so vector lanes always run along a padded width.
"""

import numpy as np

from pgrun.kernels.link import inlined
from pgrun.kernels.matmul import IDENTITY, SLOPE, dot_rows, multiply
from pgrun.kernels.simd import LANES
from pgrun.kernels.single_lane import Matrix

# Columns of `layers`: a layer's input width, that width padded, where the input lies in a row of
# scratch, and where the layer's weights and biases lie among the parameters.
INPUTS, WIDTH, COLUMN, WEIGHTS, BIASES = range(5)

_ZEROS = np.zeros(LANES, np.float32)
_ONE = np.ones(1, np.float32)


@inlined
def row_length(layers: np.ndarray) -> int:
    return layers[-1, COLUMN] + layers[-1, WIDTH]


@inlined
def _values(scratch: np.ndarray, layers: np.ndarray, layer: int) -> Matrix:
    return scratch, layers[layer, COLUMN], row_length(layers), 1


def _hidden_layers(
    parameters: np.ndarray, layers: np.ndarray, activation: int, scratch: np.ndarray, rows: int
) -> None:
    for layer in range(len(layers) - 2):
        width = layers[layer + 1, WIDTH]
        operands = (
            _values(scratch, layers, layer + 1),
            (parameters, layers[layer, BIASES], 0, 1),
            _values(scratch, layers, layer),
            (parameters, layers[layer, WEIGHTS], width, 1),
        )
        multiply(operands, (rows, layers[layer, INPUTS], width), activation)


def forward(
    parameters: np.ndarray,
    layers: np.ndarray,
    activation: int,
    scratch: np.ndarray,
    outputs: np.ndarray,
) -> None:
    """Fill `outputs` [rows, size] from the inputs at the start of each row of `scratch`."""
    _hidden_layers(parameters, layers, activation, scratch, len(outputs))
    last = len(layers) - 2
    width, biases = layers[last, WIDTH], layers[last, BIASES]
    values, weights = _values(scratch, layers, last), (parameters, layers[last, WEIGHTS], width, 1)
    for row in range(len(outputs)):
        for unit in range(outputs.shape[1]):
            product = dot_rows(values, row, weights, unit, width)
            outputs[row, unit] = product + parameters[biases + unit]


@inlined
def _load_inputs(inputs: np.ndarray, scratch: np.ndarray, stride: int) -> None:
    for row in range(len(inputs)):
        for column in range(inputs.shape[1]):
            scratch[np.uint64(row * stride + column)] = inputs[row, column]


def forward_chunks(
    parameters: np.ndarray,
    layers: np.ndarray,
    activation: int,
    chunks: np.ndarray,
    inputs: np.ndarray,
    scratch: np.ndarray,
    outputs: np.ndarray,
) -> None:
    """Each row of `chunks` is (run, first step, stop). Steps go in blocks that stay in cache."""
    block = len(scratch) // row_length(layers)
    for chunk in range(len(chunks)):
        run, first, stop = chunks[chunk, 0], chunks[chunk, 1], chunks[chunk, 2]
        for start in range(first, stop, block):
            end = min(start + block, stop)
            _load_inputs(inputs[start:end], scratch, row_length(layers))
            forward(parameters[run], layers, activation, scratch, outputs[start:end])


def _transpose_weights(parameters: np.ndarray, layers: np.ndarray, transposed: np.ndarray) -> None:
    for layer in range(1, len(layers) - 2):
        start, inputs, width = (
            layers[layer, WEIGHTS],
            layers[layer, WIDTH],
            layers[layer + 1, WIDTH],
        )
        for band in range(0, layers[layer, INPUTS], LANES):
            for j in range(width):
                for i in range(band, min(band + LANES, layers[layer, INPUTS])):
                    source = np.uint64(start + i * width + j)
                    transposed[np.uint64(start + j * inputs + i)] = parameters[source]


def _accumulate(out: Matrix, left: Matrix, right: Matrix, shape: tuple[int, int, int]) -> None:
    multiply((out, out, left, right), shape, IDENTITY)


def _pass_back(
    values: Matrix, slopes: Matrix, weights: Matrix, shape: tuple[int, int, int], activation: int
) -> None:
    """Overwrite a layer's values with the loss's slope before its activation."""
    multiply((values, (_ZEROS, 0, 0, 0), slopes, weights), shape, activation + SLOPE)


def backward_chunks(
    parameters: np.ndarray,
    layers: np.ndarray,
    activation: int,
    chunks: np.ndarray,
    inputs: np.ndarray,
    scratch: np.ndarray,
    transposed: np.ndarray,
    output_slopes: np.ndarray,
    gradients: np.ndarray,
) -> None:
    """Write each chunk's vector-Jacobian product with `output_slopes` [outputs, steps] to its row.

    Hidden values are recomputed block by block, which is faster than fetching them from memory.
    """
    stride, last = row_length(layers), len(layers) - 2
    block, units = len(scratch) // stride, len(output_slopes)
    for chunk in range(len(chunks)):
        own, gradient = parameters[chunks[chunk, 0]], gradients[chunk]
        for index in range(len(gradient)):
            gradient[index] = 0
        _transpose_weights(own, layers, transposed)
        for start in range(chunks[chunk, 1], chunks[chunk, 2], block):
            rows = min(block, chunks[chunk, 2] - start)
            _load_inputs(inputs[start : start + rows], scratch, stride)
            _hidden_layers(own, layers, activation, scratch, rows)

            for unit in range(units):
                total = gradient[layers[last, BIASES] + unit]
                for row in range(rows):
                    slope = output_slopes[unit, np.uint64(start + row)]
                    scratch[np.uint64(row * stride + layers[-1, COLUMN] + unit)] = slope
                    total += slope
                gradient[layers[last, BIASES] + unit] = total

            for layer in range(last, -1, -1):
                values, slopes = (
                    _values(scratch, layers, layer),
                    _values(scratch, layers, layer + 1),
                )
                at, width = layers[layer, WEIGHTS], layers[layer, WIDTH]
                if layer == last:
                    slopes_by_unit = (scratch, slopes[1], 1, stride)
                    out = (gradient, at, width, 1)
                    _accumulate(out, slopes_by_unit, values, (units, rows, width))
                else:
                    above = layers[layer + 1, WIDTH]
                    values_by_unit = (scratch, values[1], 1, stride)
                    shape = (layers[layer, INPUTS], rows, above)
                    _accumulate((gradient, at, above, 1), values_by_unit, slopes, shape)
                    biases = (gradient, layers[layer, BIASES], 0, 1)
                    multiply((biases, biases, (_ONE, 0, 0, 0), slopes), (1, rows, above), IDENTITY)
                if layer > 0:
                    weights = (own if layer == last else transposed, at, width, 1)
                    shape = (rows, layers[layer + 1, INPUTS], width)
                    _pass_back(values, slopes, weights, shape, activation)
