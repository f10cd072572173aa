"""Arithmetic on 16 float32 values at once, held in registers.

Numba vectorises loops but keeps their sums in memory, which costs small matrix products most of
their speed. LLVM maps these operations onto whichever SIMD instructions the processor has.
"""

import math
from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np
from llvmlite import ir
from numba import types
from numba.core import cgutils
from numba.extending import intrinsic, models, register_model

LANES = 16

_VECTOR = ir.VectorType(ir.FloatType(), LANES)


class Matrix(NamedTuple):
    """A view of a flat array. A stride of 0 repeats a row or a column."""

    array: np.ndarray
    offset: int
    row_stride: int
    column_stride: int


class _LanesType(types.Type):
    pass


_lanes = _LanesType("pgrun_lanes")


@register_model(_LanesType)
class _LanesModel(models.PrimitiveModel):
    def __init__(self, manager: Any, numba_type: Any) -> None:
        super().__init__(manager, numba_type, _VECTOR)


def _address(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
    array, offset, row_stride, column_stride = cgutils.unpack_tuple(builder, arguments[0])
    data = context.make_array(signature.args[0][0])(context, builder, array).data
    along = builder.add(
        builder.mul(arguments[1], row_stride), builder.mul(arguments[2], column_stride)
    )
    return builder.gep(data, [builder.add(offset, along)], inbounds=True)


def _shuffle(builder: Any, vector: Any, order: list[int]) -> Any:
    return builder.shuffle_vector(vector, vector, ir.VectorType(ir.IntType(32), len(order))(order))


def _repeat(builder: Any, scalar: Any) -> Any:
    first = builder.insert_element(_VECTOR(None), scalar, ir.IntType(32)(0))
    return _shuffle(builder, first, [0] * LANES)


@intrinsic
def load(_: Any, matrix: Any, row: Any, column: Any) -> Any:
    def generate(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        address = _address(context, builder, signature, arguments)
        return builder.load(builder.bitcast(address, _VECTOR.as_pointer()), align=4)

    return _lanes(matrix, types.intp, types.intp), generate


@intrinsic
def load_repeated(_: Any, matrix: Any, row: Any, column: Any) -> Any:
    def generate(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        return _repeat(builder, builder.load(_address(context, builder, signature, arguments)))

    return _lanes(matrix, types.intp, types.intp), generate


@intrinsic
def store(_: Any, matrix: Any, row: Any, column: Any, value: Any) -> Any:
    def generate(context: Any, builder: Any, signature: Any, arguments: Any) -> None:
        address = _address(context, builder, signature, arguments)
        builder.store(arguments[3], builder.bitcast(address, _VECTOR.as_pointer()), align=4)

    return types.void(matrix, types.intp, types.intp, _lanes), generate


@intrinsic
def repeated(_: Any, value: Any) -> Any:
    def generate(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        return _repeat(builder, arguments[0])

    return _lanes(types.float32), generate


@intrinsic
def multiply_add(_: Any, a: Any, b: Any, c: Any) -> Any:
    def generate(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        kind = ir.FunctionType(_VECTOR, [_VECTOR] * 3)
        fused = cgutils.get_or_insert_function(builder.module, kind, f"llvm.fmuladd.v{LANES}f32")
        return builder.call(fused, arguments)

    return _lanes(_lanes, _lanes, _lanes), generate


@intrinsic
def total(_: Any, value: Any) -> Any:
    def generate(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        vector = arguments[0]
        while half := vector.type.count // 2:
            lower = _shuffle(builder, vector, list(range(half)))
            vector = builder.fadd(lower, _shuffle(builder, vector, list(range(half, 2 * half))))
        return builder.extract_element(vector, ir.IntType(32)(0))

    return types.float32(_lanes), generate


def _binary(name: str, build: Callable[[Any, Any, Any], Any]) -> Any:
    def define(_: Any, a: Any, b: Any) -> Any:
        return _lanes(_lanes, _lanes), lambda context, builder, _, pair: build(builder, *pair)

    define.__name__ = name
    return intrinsic(define)


times = _binary("times", lambda ops, a, b: ops.fmul(a, b))
minus = _binary("minus", lambda ops, a, b: ops.fsub(a, b))
over = _binary("over", lambda ops, a, b: ops.fdiv(a, b))
at_least = _binary("at_least", lambda ops, a, b: ops.select(ops.fcmp_ordered("<", a, b), b, a))
at_most = _binary("at_most", lambda ops, a, b: ops.select(ops.fcmp_ordered(">", a, b), b, a))
where_positive = _binary(
    "where_positive",
    lambda ops, a, b: ops.select(ops.fcmp_ordered(">", a, _VECTOR(None)), b, _VECTOR(None)),
)


def aligned_zeros(*shape: int) -> np.ndarray:
    """float32 zeros that start on a cache line, so that no vector straddles two."""
    room = np.zeros(math.prod(shape) + LANES, np.float32)
    return room[-room.ctypes.data % 64 // 4 :][: math.prod(shape)].reshape(shape)
