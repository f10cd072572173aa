"""The CPU side of `Segments`. Segment k spans bounds[k] to bounds[k + 1]."""

import numpy as np

from pgrun.kernels.link import cpu_kernel
from pgrun.kernels.matmul import dot_rows
from pgrun.kernels.simd import LANES


@cpu_kernel
def means_and_variances(table: np.ndarray, bounds: np.ndarray, out: np.ndarray) -> None:
    for segment in range(len(bounds) - 1):
        first, stop = bounds[segment], bounds[segment + 1]
        sums, squares = out[0, segment], out[1, segment]
        # Measured from the first row, so that a constant has a variance of exactly 0.
        for block in range(first, stop, 256):
            for column in range(table.shape[1]):
                origin, total, square = (
                    np.float64(table[first, column]),
                    sums[column],
                    squares[column],
                )
                for row in range(block, min(block + 256, stop)):
                    offset = table[np.uint64(row), column] - origin
                    total += offset
                    square += offset * offset
                sums[column], squares[column] = total, square
        for column in range(table.shape[1] if stop > first else 0):
            offset = sums[column] / (stop - first)
            sums[column] = table[first, column] + offset
            squares[column] = max(squares[column] / (stop - first) - offset * offset, 0.0)


@cpu_kernel
def moments(columns: tuple[np.ndarray, ...], bounds: np.ndarray, out: np.ndarray) -> None:
    for index in range(len(columns)):
        column = columns[index]
        for segment in range(len(bounds) - 1):
            total, squares = 0.0, 0.0
            for element in range(np.uint64(bounds[segment]), np.uint64(bounds[segment + 1])):
                value = np.float64(column[element])
                total += value
                squares += value * value
            count = max(bounds[segment + 1] - bounds[segment], 1)
            out[0, index, segment], out[1, index, segment] = total / count, squares / count


@cpu_kernel
def discounted_sums(
    values: np.ndarray, bounds: np.ndarray, discounts: np.ndarray, sums: np.ndarray
) -> None:
    for segment in range(len(discounts)):
        total, discount = 0.0, discounts[segment]
        for step in range(bounds[segment + 1] - 1, bounds[segment] - 1, -1):
            total = values[step] + discount * total
            sums[step] = total


@cpu_kernel
def grams(table: np.ndarray, bounds: np.ndarray, out: np.ndarray) -> None:
    rows, elements = table.shape
    flat = table.reshape(-1)
    for segment in range(len(out)):
        # Short stretches are summed in float32 lanes, and the stretches in float64.
        for first in range(bounds[segment], bounds[segment + 1], 256):
            count = min(256, bounds[segment + 1] - first)
            whole, stretch = count - count % LANES, (flat, first, elements, 1)
            for i in range(rows):
                for j in range(i + 1):
                    total = float(dot_rows(stretch, i, stretch, j, whole))
                    for element in range(first + whole, first + count):
                        total += table[i, np.uint64(element)] * table[j, np.uint64(element)]
                    out[segment, i, j] += total
                    out[segment, j, i] = out[segment, i, j]


@cpu_kernel
def weighted_rows(
    table: np.ndarray, bounds: np.ndarray, weights: np.ndarray, sums: np.ndarray
) -> None:
    for segment in range(len(weights)):
        for row in range(len(table)):
            weight = weights[segment, row]
            for element in range(np.uint64(bounds[segment]), np.uint64(bounds[segment + 1])):
                sums[element] += weight * table[row, element]
