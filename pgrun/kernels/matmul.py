"""Small matrix products with the activation folded in.

Every result is one chain of multiply-adds in a fixed order, so it does not depend on how rows are
grouped into tiles, blocks or threads.
"""

import numba
from numba.core.codegen import get_host_cpu_features

from pgrun.kernels.link import inlined
from pgrun.kernels.simd import LANES, TANH, Matrix, Product, apply_tanh, tiles

# Six rows of sums take 24 of AVX-512's 32 registers at four vectors each. At one vector each, they
# take 12 of AVX2's 16, and 24 of NEON's 32.
_VECTORS = 4 if "+avx512f" in (numba.config.CPU_FEATURES or get_host_cpu_features()) else 1
six_rows, four_rows, one_row = tiles(6, _VECTORS), tiles(4, _VECTORS), tiles(1, 4)


@inlined
def transposed(of: Matrix) -> Matrix:
    return Matrix(of.address, of.column_stride, of.row_stride)


def multiply(product: Product) -> None:
    rows, done = product.rows, 0
    if rows >= 4:
        sixes = 6 * (rows // 6 - (2 <= rows % 6 < 4))  # so that at most one row is left alone
        done = rows - rows % 2
        six_rows(product, 0, sixes)
        four_rows(product, sixes, done)
    one_row(product, done, rows)
    if product.finish == TANH:
        for row in range(rows):
            for column in range(0, product.columns, LANES):
                apply_tanh(product.out, row, column)
