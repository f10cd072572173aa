"""The innermost loops of matrix products, on 16 float32 values at once, held in registers.

Numba vectorises loops but keeps their sums in memory, which costs small products most of their
speed. So these are spelled out for LLVM, which maps them onto the processor's SIMD instructions.
"""

import functools
import math
from typing import Any, NamedTuple

import numpy as np
from llvmlite import ir
from numba import types
from numba.core import cgutils
from numba.extending import intrinsic

LANES = 16
SQUARE = 4  # every processor can shuffle so many values in one instruction

# What is done to each sum before it is stored. Adding SLOPE to an activation multiplies the sum by
# that activation's derivative, which is read from the activation's output.
IDENTITY, RELU, TANH = 0, 1, 2
SLOPE = 2

# Lambert's continued fraction tanh x = x/(1 + x²/(3 + x²/(5 + … x²/25))) as x P(x²)/Q(x²).
# Clamped at 8, it is within 4e-7 of tanh in float32.
_TANH_P = (1.0, 4095.0, 2552550.0, 523783260.0, 41247931725.0, 1159525191825.0, 7905853580625.0)
_TANH_Q = (
    91.0, 120120.0, 41351310.0, 5237832600.0, 252070693875.0, 3794809718700.0, 7905853580625.0,
)  # fmt: skip
_TANH_SATURATES = 8.0

_VECTOR, _INDEX = ir.VectorType(ir.FloatType(), LANES), ir.IntType(64)


class Matrix(NamedTuple):
    """Of float32. A stride of 0 repeats a row or a column. But for `left`, columns are adjacent."""

    address: int
    row_stride: int
    column_stride: int


class Product(NamedTuple):
    """out = finish(start + left @ right). `columns` is a multiple of LANES."""

    out: Matrix
    start: Matrix
    left: Matrix
    right: Matrix
    activated: Matrix  # for a SLOPE
    rows: int
    inner: int
    columns: int
    finish: int


class _View(NamedTuple):
    first: Any
    down: Any
    across: Any


class _Lanes:
    """Writes vector instructions."""

    def __init__(self, builder: Any, count: int = LANES) -> None:
        self.ops, self._pointer = builder, ir.VectorType(ir.FloatType(), count).as_pointer()

    def view(self, matrix: Any, row: Any, column: Any, is_left: bool = False) -> _View:
        """From that entry on. LLVM can then work out the steps to its neighbours just once."""
        address, down, across = cgutils.unpack_tuple(self.ops, matrix)
        first = self.ops.inttoptr(address, ir.FloatType().as_pointer())
        whole = _View(first, down, across if is_left else _INDEX(1))
        return whole._replace(first=self._at(whole, row, column))

    def _at(self, view: _View, *place: Any) -> Any:
        row, column = (_INDEX(at) if isinstance(at, int) else at for at in place)
        along = self.ops.add(self.ops.mul(row, view.down), self.ops.mul(column, view.across))
        return self.ops.gep(view.first, [along], inbounds=True)

    def load(self, *place: Any) -> Any:
        return self.ops.load(self.ops.bitcast(self._at(*place), self._pointer), align=4)

    def load_repeated(self, *place: Any) -> Any:
        first = self.ops.insert_element(_VECTOR(None), self.ops.load(self._at(*place)), _INDEX(0))
        return self.shuffle(first, [0] * LANES)

    def store(self, value: Any, *place: Any) -> None:
        self.ops.store(value, self.ops.bitcast(self._at(*place), self._pointer), align=4)

    def shuffle(self, vector: Any, order: list[int], second: Any = None) -> Any:
        mask = ir.VectorType(ir.IntType(32), len(order))(order)
        return self.ops.shuffle_vector(vector, second or vector, mask)

    def multiply_add(self, *terms: Any) -> Any:
        kind, name = ir.FunctionType(_VECTOR, [_VECTOR] * 3), f"llvm.fmuladd.v{LANES}f32"
        return self.ops.call(cgutils.get_or_insert_function(self.ops.module, kind, name), terms)

    def _bounded(self, x: Any, past: str, bound: float) -> Any:
        return self.ops.select(self.ops.fcmp_ordered(past, x, _VECTOR(bound)), _VECTOR(bound), x)

    def _polynomial(self, coefficients: tuple[float, ...], x: Any) -> Any:
        terms = map(_VECTOR, coefficients)
        return functools.reduce(lambda value, term: self.multiply_add(value, x, term), terms)

    def finished(self, finish: int, x: Any, *activated: Any) -> Any:
        ops, zero = self.ops, _VECTOR(0.0)
        if finish == RELU:
            return self._bounded(x, "<", 0.0)
        if finish == TANH:
            x = self._bounded(self._bounded(x, "<", -_TANH_SATURATES), ">", _TANH_SATURATES)
            top, bottom = (self._polynomial(terms, ops.fmul(x, x)) for terms in (_TANH_P, _TANH_Q))
            return ops.fdiv(ops.fmul(x, top), bottom)
        if finish == RELU + SLOPE:
            return ops.select(ops.fcmp_ordered(">", self.load(*activated), zero), x, zero)
        if finish == TANH + SLOPE:
            output = self.load(*activated)
            return ops.fmul(x, ops.fsub(_VECTOR(1.0), ops.fmul(output, output)))
        return x

    def tile(self, product: Product, row: Any, column: Any, height: int, width: int) -> None:
        """From that row and column, with each of its sums in a register."""
        ops, rows, columns = self.ops, range(height), range(0, width, LANES)
        out, start, activated = (
            self.view(matrix, row, column)
            for matrix in (product.out, product.start, product.activated)
        )
        left, right = self.view(product.left, row, 0, True), self.view(product.right, 0, column)
        sums = {
            (i, j): cgutils.alloca_once_value(ops, self.load(start, i, j))
            for i in rows
            for j in columns
        }
        with cgutils.for_range(ops, product.inner) as loop:
            lefts = {i: self.load_repeated(left, i, loop.index) for i in rows}
            rights = {j: self.load(right, loop.index, j) for j in columns}
            for (i, j), slot in sums.items():
                ops.store(self.multiply_add(lefts[i], rights[j], ops.load(slot)), slot)
        # tanh is long, so it has a loop of its own afterwards, which keeps the code small.
        done = ops.append_basic_block()
        cases = ops.switch(product.finish, done)
        for finish in (RELU, RELU + SLOPE, TANH + SLOPE):
            cases.add_case(_INDEX(finish), case := ops.append_basic_block())
            ops.position_at_end(case)
            for place, slot in sums.items():
                ops.store(self.finished(finish, ops.load(slot), activated, *place), slot)
            ops.branch(done)
        ops.position_at_end(done)
        for place, slot in sums.items():
            self.store(ops.load(slot), out, *place)


def tiles(height: int, vectors: int) -> Any:
    """A function `(product, first, stop)` for those of its rows, in tiles of this shape.

    Where the finish is TANH, it leaves that to `apply_tanh`.
    """

    def generate(context: Any, ops: Any, signature: Any, arguments: Any) -> None:
        product, column = Product(*cgutils.unpack_tuple(ops, arguments[0])), _INDEX(0)
        for width in dict.fromkeys((vectors * LANES, LANES)):
            end = ops.sub(product.columns, ops.srem(product.columns, _INDEX(width)))
            with (
                cgutils.for_range_slice(ops, column, end, _INDEX(width)) as (j, _),
                cgutils.for_range_slice(ops, *arguments[1:], _INDEX(height)) as (i, _),
            ):
                _Lanes(ops).tile(product, i, j, height, width)
            column = end

    def define(_: Any, product: Any, first: Any, stop: Any) -> Any:
        return types.void(product, types.intp, types.intp), generate

    define.__name__ = f"tiles_{height}_by_{vectors}"
    return intrinsic(define)


@intrinsic
def apply_tanh(_: Any, matrix: Any, row: Any, column: Any) -> Any:
    def generate(context: Any, ops: Any, signature: Any, arguments: Any) -> None:
        place = (lanes := _Lanes(ops)).view(*arguments), 0, 0
        lanes.store(lanes.finished(TANH, lanes.load(*place)), *place)

    return types.void(matrix, types.intp, types.intp), generate


@intrinsic
def dot_rows(_: Any, left: Any, left_row: Any, right: Any, right_row: Any, width: Any) -> Any:
    def generate(context: Any, ops: Any, signature: Any, arguments: Any) -> Any:
        lanes, slot = _Lanes(ops), cgutils.alloca_once_value(ops, _VECTOR(0.0))
        with cgutils.for_range_slice(ops, _INDEX(0), arguments[4], _INDEX(LANES)) as (j, _):
            pair = (
                lanes.load(lanes.view(arguments[at], arguments[at + 1], j), 0, 0) for at in (0, 2)
            )
            ops.store(lanes.multiply_add(*pair, ops.load(slot)), slot)
        sums = ops.load(slot)
        while half := sums.type.count // 2:
            halves = (lanes.shuffle(sums, [*range(at, at + half)]) for at in (0, half))
            sums = ops.fadd(*halves)
        return ops.extract_element(sums, _INDEX(0))

    return types.float32(left, types.intp, right, types.intp, types.intp), generate


@intrinsic
def transpose_square(_: Any, source: Any, target: Any, row: Any, column: Any) -> Any:
    """Of SQUARE rows and columns, from (row, column) in one matrix to (column, row) in the other."""

    def generate(context: Any, ops: Any, signature: Any, arguments: Any) -> None:
        (source, target, row, column), lanes = arguments, _Lanes(ops, SQUARE)
        source, target = lanes.view(source, row, column), lanes.view(target, column, row)
        rows = [lanes.load(source, at, 0) for at in range(SQUARE)]
        for _ in range(2):  # each perfect shuffle turns one bit of the row into one of the column
            rows = [
                lanes.shuffle(rows[at], order, rows[at + 2])
                for at in range(2)
                for order in ([0, 4, 1, 5], [2, 6, 3, 7])
            ]
        for at, values in enumerate(rows):
            lanes.store(values, target, at, 0)

    return types.void(source, target, types.intp, types.intp), generate


@intrinsic
def matrix(_: Any, array: Any, offset: Any, row_stride: Any, column_stride: Any) -> Any:
    """A view of a contiguous array, from its entry at `offset`."""

    def generate(context: Any, ops: Any, signature: Any, arguments: Any) -> Any:
        data = context.make_array(signature.args[0])(context, ops, arguments[0]).data
        address = ops.ptrtoint(ops.gep(data, arguments[1:2]), _INDEX)
        return context.make_tuple(ops, signature.return_type, [address, *arguments[2:]])

    kind = types.NamedUniTuple(types.intp, 3, Matrix)
    return kind(array, types.intp, types.intp, types.intp), generate


def aligned_zeros(*shape: int) -> np.ndarray:
    """float32 zeros that start on a cache line, so that no vector straddles two."""
    room = np.zeros(math.prod(shape) + LANES, np.float32)
    return room[-room.ctypes.data % 64 // 4 :][: math.prod(shape)].reshape(shape)
