"""Record the kernels that some Python calls, and call them again and again with no Python between.

Python costs a few microseconds around each kernel, which is most of a tiny update. A replay runs the
same machine code on the same arrays, so it gives the same bits, and it takes milliseconds to set up.

Only kernels are replayed. So the recorded code may make arrays and pass them on, but must leave all
arithmetic on changing values to kernels, and give each array room for the most that it could hold.
"""

import contextlib
import contextvars
import ctypes
import functools
import struct
from collections.abc import Callable, Iterable, Iterator
from typing import Any

import llvmlite.binding as llvm
import numba
import numpy as np
from llvmlite import ir
from numba.core import cgutils
from numba.core.callconv import RETCODE_NONE, RETCODE_OK
from numba.core.registry import cpu_target

# What a kernel returns to end a replay there. So does raising an error.
STOP = -1

Call = tuple[Any, tuple[Any, ...]]  # a kernel and its arguments
_recorded: contextvars.ContextVar[list[Call] | None] = contextvars.ContextVar("calls", default=None)
_WORD = ir.IntType(64)


def is_recording() -> bool:
    return _recorded.get() is not None


def note(compiled: Any, *arguments: Any) -> None:
    if (calls := _recorded.get()) is not None:
        calls.append((compiled, arguments))


def call(compiled: Any, *arguments: Any) -> Any:
    if (calls := _recorded.get()) is not None:
        calls.append((compiled, arguments))
    return compiled(*arguments)


@contextlib.contextmanager
def recording() -> Iterator[list[Call]]:
    token = _recorded.set(calls := list[Call]())
    try:
        yield calls
    finally:
        _recorded.reset(token)


def prepared(calls: list[Call]) -> Callable[[int], bool]:
    """A function that makes the calls so many times over. It is false if a kernel stopped it."""
    _, loop, layout = _loop_over(*(_machine_code(*call) for call in calls))
    words = layout.pack(*_words([arguments for _, arguments in calls], []))
    replay = functools.partial(loop, words)
    vars(replay)["calls"] = calls  # which keeps their arrays alive
    return replay


def _machine_code(compiled: Any, arguments: tuple[Any, ...]) -> tuple[int, tuple[Any, ...]]:
    """Its address, and the types that it takes."""
    known = [*compiled.overloads.values()]
    if len(known) != 1:  # `kernel` expects one set of types, and looking at them is slow
        compiled.compile(types := tuple(map(numba.typeof, arguments)))
        known = [compiled.overloads[types]]
    address = known[0].library.get_pointer_to_function(known[0].fndesc.llvm_func_name)
    return address, known[0].signature.args


def _words(values: Iterable[Any], words: list[Any]) -> list[Any]:
    """Adds each, as Numba passes it."""
    for value in values:
        if isinstance(value, np.ndarray):  # with no owner, so that nothing counts references
            words += (
                0,
                0,
                value.size,
                value.itemsize,
                value.ctypes.data,
                *value.shape,
                *value.strides,
            )
        elif isinstance(value, tuple):
            _words(value, words)
        else:
            words.append(value)
    return words


@functools.cache
def _loop_over(*kernels: tuple[int, tuple[Any, ...]]) -> tuple[Any, Any, struct.Struct]:
    """The loop's machine code, its entry, and the layout of the words that hold all the arguments."""
    module, formats = ir.Module(), ""
    loop = ir.Function(module, ir.FunctionType(_WORD, [_WORD.as_pointer(), _WORD]), "loop")
    ops, (words, times) = ir.IRBuilder(loop.append_basic_block()), loop.args
    result, error = ops.alloca(_WORD), ops.alloca(_WORD)
    with cgutils.for_range(ops, times):
        for address, types in kernels:
            arguments = [result, error]
            for kind in cpu_target.target_context.get_arg_packer(types).argument_types:
                word = ops.gep(words, [_WORD(len(formats))])
                arguments.append(ops.load(ops.bitcast(word, kind.as_pointer())))
                formats += "d" if kind == ir.DoubleType() else "q"
            kind = ir.FunctionType(ir.IntType(32), [argument.type for argument in arguments])
            ops.store(_WORD(0), result)
            status = ops.call(ops.inttoptr(_WORD(address), kind.as_pointer()), arguments)
            raised = (ops.icmp_signed("!=", status, fine) for fine in (RETCODE_OK, RETCODE_NONE))
            stops = ops.icmp_signed("<=", ops.load(result), _WORD(STOP))
            with ops.if_then(ops.or_(ops.and_(*raised), stops)):
                ops.ret(_WORD(0))
    ops.ret(_WORD(1))
    machine = llvm.Target.from_triple(llvm.get_process_triple()).create_target_machine(
        opt=0, jit=True
    )
    engine = llvm.create_mcjit_compiler(llvm.parse_assembly(str(module)), machine)
    entry = ctypes.CFUNCTYPE(ctypes.c_int64, ctypes.c_char_p, ctypes.c_int64)(
        engine.get_function_address("loop")
    )
    return engine, entry, struct.Struct(formats)
