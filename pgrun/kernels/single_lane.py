"""The operations of `lanes.py` on one value at a time: what a CUDA thread uses in their place."""

import numpy as np

Matrix = tuple[np.ndarray, int, int, int]

LANES = 1


def load(matrix: Matrix, row: int, column: int) -> float:
    array, offset, row_stride, column_stride = matrix
    return array[offset + row * row_stride + column * column_stride]


load_repeated = load


def store(matrix: Matrix, row: int, column: int, value: float) -> None:
    array, offset, row_stride, column_stride = matrix
    array[offset + row * row_stride + column * column_stride] = value


def repeated(value: float) -> np.float32:
    return np.float32(value)


def multiply_add(a: float, b: float, c: float) -> float:
    return a * b + c


def total(value: float) -> float:
    return value


def times(a: float, b: float) -> float:
    return a * b


def minus(a: float, b: float) -> float:
    return a - b


def over(a: float, b: float) -> float:
    return a / b


def at_least(a: float, b: float) -> float:
    return b if a < b else a


def at_most(a: float, b: float) -> float:
    return b if a > b else a


def where_positive(a: float, b: float) -> float | np.float32:
    return b if a > 0 else np.float32(0)
