"""Small matrix products with the activation folded in.

Every result is one chain of multiply-adds in a fixed order, so it does not depend on how rows are
grouped into tiles, blocks or threads.
"""

from typing import Any, NamedTuple

from pgrun.kernels.link import inlined
from pgrun.kernels.simd import (
    LANES,
    Matrix,
    at_least,
    at_most,
    load,
    load_repeated,
    minus,
    multiply_add,
    over,
    repeated,
    store,
    times,
    total,
    where_positive,
)

# What is done to each sum before it is stored. Adding SLOPE to an activation multiplies the sum by
# that activation's derivative, read from the activation's output, which the result then overwrites.
IDENTITY, RELU, TANH = 0, 1, 2
SLOPE = 2

# Lambert's continued fraction tanh x = x/(1 + x²/(3 + x²/(5 + … x²/25))) as x P(x²)/Q(x²).
# Clamped at 8, it is within 4e-7 of tanh in float32.
_TANH_P = (1.0, 4095.0, 2552550.0, 523783260.0, 41247931725.0, 1159525191825.0, 7905853580625.0)
_TANH_Q = (
    91.0, 120120.0, 41351310.0, 5237832600.0, 252070693875.0, 3794809718700.0, 7905853580625.0,
)  # fmt: skip
_TANH_SATURATES = 8.0


class Product(NamedTuple):
    """out = finish(start + left @ right). `columns` is a multiple of LANES."""

    out: Matrix
    start: Matrix
    left: Matrix
    right: Matrix
    rows: int
    inner: int
    columns: int
    finish: int


@inlined
def _polynomial(coefficients: tuple[float, ...], x: Any) -> Any:
    value = repeated(coefficients[0])
    for index in range(1, len(coefficients)):
        value = multiply_add(value, x, repeated(coefficients[index]))
    return value


@inlined
def _tanh(x: Any) -> Any:
    x = at_most(at_least(x, repeated(-_TANH_SATURATES)), repeated(_TANH_SATURATES))
    square = times(x, x)
    return over(times(x, _polynomial(_TANH_P, square)), _polynomial(_TANH_Q, square))


@inlined
def _finish(out: Matrix, row: int, column: int, value: Any, finish: int) -> None:
    if finish == RELU:
        value = at_least(value, repeated(0.0))
    elif finish == TANH:
        value = _tanh(value)
    elif finish == RELU + SLOPE:
        value = where_positive(load(out, row, column), value)
    elif finish == TANH + SLOPE:
        output = load(out, row, column)
        value = times(value, minus(repeated(1.0), times(output, output)))
    store(out, row, column, value)


@inlined
def _tile(product: Product, i: int, j: int, down: int, across: int) -> None:
    """Four sums in registers, at (i, j) and three further strides of (down, across)."""
    out, start, left, right = product.out, product.start, product.left, product.right
    i1, i2, i3 = i + down, i + 2 * down, i + 3 * down
    j1, j2, j3 = j + across, j + 2 * across, j + 3 * across
    a, b, c, d = load(start, i, j), load(start, i1, j1), load(start, i2, j2), load(start, i3, j3)
    for k in range(product.inner):
        a = multiply_add(load_repeated(left, i, k), load(right, k, j), a)
        b = multiply_add(load_repeated(left, i1, k), load(right, k, j1), b)
        c = multiply_add(load_repeated(left, i2, k), load(right, k, j2), c)
        d = multiply_add(load_repeated(left, i3, k), load(right, k, j3), d)
    _finish(out, i, j, a, product.finish)
    if down or across:
        _finish(out, i1, j1, b, product.finish)
        _finish(out, i2, j2, c, product.finish)
        _finish(out, i3, j3, d, product.finish)


@inlined
def multiply(product: Product) -> None:
    rows, columns = product.rows, product.columns
    tiled_rows = rows - rows % 4
    if tiled_rows:
        for j in range(0, columns, LANES):
            for i in range(0, tiled_rows, 4):
                _tile(product, i, j, 1, 0)
    tiled_columns = columns - columns % (4 * LANES)
    for i in range(tiled_rows, rows):
        for j in range(0, tiled_columns, 4 * LANES):
            _tile(product, i, j, 0, LANES)
        for j in range(tiled_columns, columns, LANES):
            _tile(product, i, j, 0, 0)


@inlined
def dot_rows(left: Matrix, left_row: int, right: Matrix, right_row: int, width: int) -> float:
    sums = repeated(0.0)
    for j in range(0, width, LANES):
        sums = multiply_add(load(left, left_row, j), load(right, right_row, j), sums)
    return total(sums)
