"""Turn plain Python functions into cached kernels.

Kernels and users' dynamics carry no Numba decorators. `kernel` copies a function together with all
that it calls and compiles the copies, so the source still runs as Python. Numba's disk cache watches
only a function's own file, so each copy is named after a digest of all the code and constants that
it reaches: an edit anywhere gives a new cache entry, and no two programs ever share one.
"""

import contextlib
import functools
import hashlib
import os
import pickle
import random
import sys
import time
from collections.abc import Callable, Iterator
from pathlib import Path
from types import CellType, CodeType, FunctionType, ModuleType, SimpleNamespace
from typing import Any

import llvmlite.binding as llvm
import numba
import numpy as np
from numba.core import event
from numba.core.caching import FunctionCache
from numba.core.codegen import JITCodeLibrary, get_host_cpu_features
from numba.core.compiler import Compiler
from numba.core.registry import cpu_target
from numba.core.runtime import rtsys

from pgrun.messages import UsageError

Function = Callable[..., Any]

_KNOWN_TO_NUMBA = {"numba", "numpy", "scipy", *sys.stdlib_module_names}
# Compiler options and intrinsics shape the machine code too, but no walk reaches them.
_SALT = b"".join(Path(__file__).with_name(name).read_bytes() for name in ("link.py", "simd.py"))
# Numba keeps an entry for each kind of processor, but numbers them without a lock. So two kinds that
# share a cache, as a cluster's nodes do, could swap machine code, unless their files differ in name.
_SALT += f"{llvm.get_host_cpu_name()} {get_host_cpu_features()} {numba.__version__}".encode()
# Marks a digest that cannot see into something, such as a user's Enum or vectorised function.
_UNCACHEABLE = "_uncacheable"
_compiled: dict[tuple[str, bool], Any] = {}
_in_compiler = event.TimingListener()
event.register("numba:compiler_lock", _in_compiler)


def inlined(function: Function) -> Function:
    """Have the compiler merge `function` into its callers, where constants can fold."""
    function.__dict__["inlined"] = True
    return function


def kernel(function: Function, **replace: Any) -> Function:
    """`function` as machine code that releases the GIL. It compiles, or loads, on first call.

    `replace` gives other values to global names in pgrun's own code. Call a kernel with one set of
    types only: Numba numbers a function's cache files without a lock, so two processes that compile
    different signatures at once could swap them.
    """
    if numba.config.DISABLE_JIT:
        raise UsageError(
            "pgrun cannot run with NUMBA_DISABLE_JIT. To debug your dynamics, use env.compiled=false."
        )
    sources: list[FunctionType] = []

    def link_value(value: Any, names: tuple[str, ...]) -> tuple[Any, str]:
        value = getattr(value, "py_func", value)
        if _is_random(value, names):
            raise UsageError(
                "Compiled dynamics must draw from their `rng` argument, or seeds would not repeat. "
                "Use pgrun.envs.uniform, normal, integer, poisson or exponential."
            )
        if isinstance(value, ModuleType):
            return link_module(value, names)
        if isinstance(value, FunctionType) and not _is_library(value.__module__):
            return link_function(value)
        if callable(value):
            home = getattr(value, "__module__", type(value).__module__)
            if _is_library(home) or str(home).startswith("pgrun."):
                return (
                    value,
                    f"{home}.{getattr(value, '__name__', '')}{getattr(value, '_fields', '')}",
                )
            return value, f"{id(value)}{_UNCACHEABLE}"
        if isinstance(value, int | float):
            return value, repr(value)
        with np.printoptions(threshold=sys.maxsize, floatmode="unique"):
            return value, repr(value)

    def link_module(module: ModuleType, names: tuple[str, ...]) -> tuple[Any, str]:
        if _is_library(module.__name__):
            return module, module.__name__
        copy, digests = ModuleType(module.__name__), []
        for index, name in enumerate(names):
            if name in vars(module):
                others = names[:index] + names[index + 1 :]
                vars(copy)[name], digest = link_value(vars(module)[name], others)
                digests.append(digest)
        return copy, repr(digests)

    @functools.cache
    def link_function(source: FunctionType) -> tuple[Any, str]:
        sources.append(source)
        codes = list(_nested_code(source.__code__))
        names = tuple(dict.fromkeys(name for code in codes for name in code.co_names))
        visible = {**source.__globals__, **(replace if _is_ours(source) else {})}
        used = {name: link_value(visible[name], names) for name in names if name in visible}
        cells = [link_value(cell.cell_contents, names) for cell in source.__closure__ or ()]
        defaults = [link_value(value, names) for value in source.__defaults__ or ()]
        contents = (
            [
                (code.co_code, code.co_names, code.co_varnames, _plain_constants(code))
                for code in codes
            ],
            [digest for _, digest in (*used.values(), *cells, *defaults)],
            [getattr(kind, "_fields", ()) for kind in source.__annotations__.values()],
            (source.__module__, source.__dict__),
        )
        digest = hashlib.sha256(_SALT + repr(contents).encode()).hexdigest()[:16]
        digest += _UNCACHEABLE * (_UNCACHEABLE in repr(contents))
        copy = FunctionType(
            source.__code__,
            visible | {name: value for name, (value, _) in used.items()},
            argdefs=source.__defaults__,
            closure=tuple(CellType(value) for value, _ in cells),
        )
        copy.__qualname__ = f"{source.__name__}_{digest}"
        copy.__dict__.update(source.__dict__)
        return _compile(copy, is_entry=False), digest

    compiled = _compile(link_value(function, ())[0].py_func, is_entry=True)
    # Numba raises RuntimeError when it finds no writable directory; the kernel then just recompiles.
    with contextlib.suppress(RuntimeError):
        if not compiled.py_func.__qualname__.endswith(_UNCACHEABLE):
            compiled._cache = _ForgivingCache(compiled.py_func, all(map(_is_ours, sources)))
    return compiled


def with_names(function: Function, **replace: Any) -> Function:
    """`function` as Python, with other values for some global names, as `kernel` can give it."""
    return FunctionType(function.__code__, function.__globals__ | replace)


class _ForgivingCache(FunctionCache):
    """A full disk or a damaged file costs a compilation, not the run."""

    def __init__(self, function: FunctionType, is_all_ours: bool) -> None:
        super().__init__(function)
        self._is_all_ours = is_all_ours

    def load_overload(self, *arguments: Any) -> Any:
        # Numba's own method first imports the whole compiler, which is a sixth of a short run. That
        # defines a few symbols, as for hashing text, which only users' code could need.
        start_runtime()
        load = self._load_overload if self._is_all_ours else super().load_overload
        try:
            return load(*arguments)
        except Exception:  # a damaged pickle can raise anything
            with contextlib.suppress(OSError):
                self.flush()
            return None

    def save_overload(self, *arguments: Any) -> None:
        with contextlib.suppress(OSError, EOFError, pickle.UnpicklingError):
            super().save_overload(*arguments)


def unchecked(compiled: Any, *examples: Any) -> Function:
    """A kernel's machine code for arguments like these, without Numba's look at their types.

    That saves microseconds a call. It is only for buffers whose dtype and order never change.
    """
    return compiled.compile(tuple(map(numba.typeof, examples)))


def working_clock() -> float:
    """Seconds on a clock that stands still while Numba compiles a kernel or loads it."""
    return time.perf_counter() - (_in_compiler.duration if _in_compiler.done else 0.0)


def start_runtime() -> None:
    """All that compiled code needs of Numba. Workers that are forked afterwards inherit it."""
    rtsys.initialize(cpu_target.target_context)


@contextlib.contextmanager
def on_first_compile(notify: Callable[[], None]) -> Iterator[None]:
    """Call `notify` once if anything inside the block misses the cache, but not in a forked child."""
    waiting = {os.getpid(): notify}

    class Listener(event.Listener):
        def on_start(self, _: event.Event) -> None:
            if call := waiting.pop(os.getpid(), None):
                call()

        def on_end(self, _: event.Event) -> None:
            pass

    with event.install_listener("numba:compile", Listener()):
        yield


class _Part(JITCodeLibrary):
    """Code that only other kernels call.

    Numba would optimise it and make machine code of it, and do so again within each of its callers.
    Leaving that to the entry halves the wait on a first run.
    """

    codegen = SimpleNamespace(set_env=lambda *_: None)

    def _optimize_final_module(self) -> None:
        pass

    def _finalize_final_module(self) -> None:
        self._finalize_dynamic_globals()
        self._finalized = True


class _PartCompiler(Compiler):
    def __init__(self, *arguments: Any) -> None:
        super().__init__(*arguments)
        self.state.library = _Part(self.state.targetctx.codegen(), "part")


def _compile(function: FunctionType, is_entry: bool) -> Any:
    """Only an entry can be called from Python. The code for that takes long to compile."""
    if (key := (function.__qualname__, is_entry)) not in _compiled:
        # pgrun's kernels never allocate, so they skip reference counts. Users' code may allocate,
        # and may index past the end of an array.
        is_users = not _is_ours(function)
        _compiled[key] = numba.njit(
            function,
            nogil=True,
            error_model="numpy",
            _nrt=is_users,
            boundscheck=is_users,
            forceinline=hasattr(function, "inlined"),
            no_cfunc_wrapper=True,
            no_cpython_wrapper=not is_entry,
            pipeline_class=Compiler if is_entry else _PartCompiler,
        )
    return _compiled[key]


def _is_random(value: Any, names: tuple[str, ...]) -> bool:
    """Python's or NumPy's random module, a function from one, or a generator."""
    owner = getattr(value, "__self__", value)
    home = value.__name__ if isinstance(value, ModuleType) else getattr(value, "__module__", "")
    is_generator = isinstance(owner, random.Random | np.random.RandomState | np.random.Generator)
    is_from_module = f"{home}.".startswith(("random.", "numpy.random."))
    return is_generator or is_from_module or (value is np and "random" in names)


def _is_ours(function: FunctionType) -> bool:
    return str(function.__module__).startswith("pgrun.")


def _is_library(module_name: str | None) -> bool:
    return str(module_name).partition(".")[0] in _KNOWN_TO_NUMBA


def _nested_code(code: CodeType) -> Iterator[CodeType]:
    yield code
    for constant in code.co_consts:
        if isinstance(constant, CodeType):
            yield from _nested_code(constant)


def _plain_constants(code: CodeType) -> list[Any]:
    return [constant for constant in code.co_consts if not isinstance(constant, CodeType)]
