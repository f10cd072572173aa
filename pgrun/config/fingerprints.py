"""Digests of live Python objects, such as a notebook's class, which has no file to read.

Equal digests mean the same code and values. Where that cannot be told, the digests differ.
"""

import contextlib
import dis
import functools
import hashlib
import os
import sys
from collections.abc import Iterator
from types import CodeType, FunctionType, MappingProxyType, MethodType, ModuleType
from typing import Any

from pgrun.config.sources import module_digests

_ATOMS = (type(None), bool, int, float, complex, str, bytes, range, type(...))
_CODE = (
    type, FunctionType, MethodType, staticmethod, classmethod, property, functools.partial,
    functools.cached_property,
)  # fmt: skip
# What Python itself puts in a class, some of it only on use.
_BOOKKEEPING = {
    "__dict__", "__weakref__", "__firstlineno__", "__slotnames__", "__annotations__", "_abc_impl",
    "__orig_bases__", "__parameters__", "__dataclass_fields__", "__dataclass_params__",
}  # fmt: skip
_THIS_PROCESS = os.urandom(8).hex()
_opaque: dict[int, Any] = {}  # kept alive, so that no other object gets the same id


def import_name(value: Any) -> str | None:
    """`module:Name`, if another process could import this very object by it."""
    module = sys.modules.get(getattr(value, "__module__", None) or "")
    name = getattr(value, "__qualname__", None)
    if not module or module.__name__ == "__main__" or not getattr(module, "__spec__", None):
        return None
    return f"{module.__name__}:{name}" if vars(module).get(str(name)) is value else None


def fingerprint(root: Any, code_only: bool = False) -> str:
    """Of `root`, and all that it reaches: bases, methods, arguments, closures and globals.

    `code_only` leaves out the data, which running the code may change.
    """
    digest, unvisited = hashlib.sha256(), [root]
    places: dict[int, int] = {}
    for place, value in enumerate(unvisited):  # which grows, and keeps each object alive
        parts: list[Any] = []
        if type(value) in _ATOMS:
            label = repr(value)
        # Python shares equal tuples as it pleases.
        elif type(value) is not tuple and places.setdefault(id(value), place) != place:
            label = f"as at {places[id(value)]}"
        else:
            label, parts = _opened(value)
        parts = [part for part in parts if not code_only or isinstance(part, _CODE)]
        digest.update(ascii((label, len(parts))).encode())
        unvisited += parts
    return digest.hexdigest()[:8]


def _opened(value: Any) -> tuple[str, list[Any]]:
    """What an object is, and the objects that it depends on."""
    if isinstance(value, ModuleType):
        return f"{value.__name__} {module_digests([value.__name__])}", []
    if callable(value) and (name := import_name(value)):
        return f"{name} {module_digests([value.__module__])}", []
    if isinstance(value, FunctionType):
        defaults = [*(value.__defaults__ or ()), *(value.__kwdefaults__ or {}).values()]
        constant = [default for default in defaults if type(default) in _ATOMS]
        return f"{_code_text(value.__code__)} {constant}", [*defaults, *_outer_values(value)]
    if isinstance(value, type):
        own = {key: item for key, item in vars(value).items() if key not in _BOOKKEEPING}
        return f"class {value.__name__}", [*value.__bases__, *own, *own.values()]
    if isinstance(value, functools.partial):
        return f"partial {[*value.keywords]}", [value.func, *value.args, *value.keywords.values()]
    if isinstance(value, MethodType):
        return "method", [value.__func__, value.__self__]
    if isinstance(value, property):
        return "property", [value.fget, value.fset]
    if isinstance(value, functools.cached_property):
        return "cached_property", [value.func]
    if isinstance(value, staticmethod | classmethod) or (
        callable(value) and hasattr(value, "__wrapped__")
    ):
        return type(value).__name__, [value.__wrapped__]
    if type(value) in (list, tuple):
        return type(value).__name__, list(value)
    if type(value) in (set, frozenset):
        return "set", sorted(value, key=repr)
    if type(value) in (dict, MappingProxyType):
        return "dict", [*value, *value.values()]
    return _state_of(value)


def _state_of(value: Any) -> tuple[str, list[Any]]:
    """As `copy` would take the object apart. A lock or an open file has only its identity."""
    try:
        reduced = value.__reduce_ex__(4)
    except Exception:  # each library refuses with an error of its own
        _opaque[id(value)] = value
        return f"{_THIS_PROCESS} {id(value)}", []
    if isinstance(reduced, str):
        return f"{getattr(value, '__module__', '')}.{reduced}", []
    return "object", [list(part) if isinstance(part, Iterator) else part for part in reduced]


def _outer_values(function: FunctionType) -> Iterator[Any]:
    for cell in function.__closure__ or ():
        with contextlib.suppress(ValueError):  # not assigned yet
            yield cell.cell_contents
    for name in _global_names(function.__code__):
        yield (value := function.__globals__.get(name))
        if isinstance(value, ModuleType) and module_digests([value.__name__]):
            # The user's own, whose variables may have been set since it was imported.
            yield from map(vars(value).get, function.__code__.co_names)


@functools.cache
def _global_names(code: CodeType) -> list[str]:
    loads = (i for i in dis.get_instructions(code) if i.opname in ("LOAD_GLOBAL", "LOAD_NAME"))
    inner = (name for c in code.co_consts if isinstance(c, CodeType) for name in _global_names(c))
    return list(dict.fromkeys([*(load.argval for load in loads), *inner]))


def _code_text(code: Any) -> str:
    """Without its file and line numbers, which change each time a notebook's cell is run."""
    if isinstance(code, frozenset):
        return repr(sorted(map(repr, code)))
    if not isinstance(code, CodeType):
        return repr(code)
    constants = [*map(_code_text, code.co_consts)]
    return repr((code.co_code, code.co_exceptiontable, code.co_names, code.co_varnames, constants))
