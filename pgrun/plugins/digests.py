"""Digests of the user's code and data, so that a change makes another experiment."""

import ast
import contextlib
import dis
import functools
import hashlib
import os
import re
import sys
import sysconfig
from collections.abc import Iterable, Iterator, Mapping
from importlib.util import resolve_name
from pathlib import Path
from types import CodeType, FunctionType, MappingProxyType, MethodType, ModuleType
from typing import Any, NamedTuple

from pgrun.config.schema import PLUGINS, Settings
from pgrun.messages import UsageError
from pgrun.plugins.imports import text_from_env
from pgrun.text import typed_path

_STANDARD_LIBRARY = sysconfig.get_path("stdlib")
# Digests go by the names of their columns in a report. A variable's is VARIABLE and its name.
CODE, DATA, VARIABLE = "code.", "data.", "code.$"
Digests = dict[str, str]


class _Source(NamedTuple):
    spec: Any  # the module's, which a reload replaces
    digest: str
    imports: list[str]


# A file may be edited while its module stays loaded, so each is read once.
_sources: dict[str, _Source] = {}


def code_digests(names: Iterable[str]) -> Digests:
    """Of the modules that hold these, and the user's others that they import. Load them first."""
    digests = module_digests(list(map(_module_name, names)))
    return {CODE + name: digests[name] for name in sorted(digests)}


def data_digests(key: str, value: Any) -> Digests:
    """Of each argument under `key` that names a file, or comes from the process's environment."""
    from_env = text_from_env(value)
    if isinstance(text := from_env or value, str) and os.path.isfile(path := typed_path(text)):
        with open(path, "rb") as file:
            return {DATA + key: hashlib.file_digest(file, "sha256").hexdigest()[:8]}
    if from_env is not None:
        return {DATA + key: _secret_digest(from_env)}
    if not isinstance(value, dict | list):
        return {}
    parts = value.items() if isinstance(value, dict) else enumerate(value)
    return {k: v for name, part in parts for k, v in data_digests(f"{key}.{name}", part).items()}


def learner_digests(settings: Settings, of_task: Digests) -> Digests:
    """Of the user's network, baseline, weights and loss, bar code that the environment shares."""
    digests = code_digests(name for plugin in settings.plugins for name in plugin.imports())
    for name, plugin in zip(PLUGINS, settings.plugins, strict=True):
        digests |= data_digests(f"{name}.kwargs", plugin.kwargs)
    return {key: digest for key, digest in digests.items() if key not in of_task}


def variable_digests(variables: Mapping[str, str]) -> Digests:
    """Of a job's hydra.job.env_set, bar the variables that say only where it runs."""
    names = [name for name in sorted(variables) if not re.search("^CUDA_|_THREADS$", name)]
    return {VARIABLE + name: _secret_digest(variables[name]) for name in names}


def check_variables(digests: Digests, folder: Path) -> None:
    """Refuse to play a run's environment without the variables that it was given."""
    for key, digest in digests.items():
        name = key.removeprefix(VARIABLE)
        if name != key and _secret_digest(os.environ.get(name)) != digest:
            raise UsageError(
                f"{folder} was given hydra.job.env_set.{name}, whose value is not saved. "
                f"Set {name} to that value in the shell, and name only the runs that share it."
            )


def _secret_digest(text: str | None) -> str:
    """Too short to give the text away."""
    return hashlib.sha256(repr(text).encode()).hexdigest()[:4]


def module_digests(names: list[str]) -> dict[str, str]:
    unvisited, digests = list(names), {}
    for name in unvisited:
        module = sys.modules.get(name)
        if module and name not in digests and _is_users(module):
            if name not in _sources or _sources[name].spec is not module.__spec__:
                _sources[name] = _read(module)
            digests[name] = _sources[name].digest
            unvisited += _sources[name].imports
    return digests


def users_modules() -> list[ModuleType]:
    """Those whose digests have been taken."""
    return [sys.modules[name] for name in _sources if name in sys.modules]


def _module_name(target: str) -> str:
    name = target.partition(":")[0]
    while name and name not in sys.modules:
        name = name.rpartition(".")[0]
    return name


def _is_users(module: ModuleType) -> bool:
    """Not an installed library, and not the calling script, whose edits are mostly to settings."""
    file = getattr(module, "__file__", None) or ""
    if module.__name__.partition(".")[0] in ("pgrun", "__main__") or file.startswith(
        _STANDARD_LIBRARY
    ):
        return False
    is_installed = re.search("(site|dist)-packages", file)
    return not is_installed and file.endswith(".py") and Path(file).is_file()


def _read(module: ModuleType) -> _Source:
    """Comments, layout and line endings do not count."""
    tree, imports = ast.parse(Path(str(module.__file__)).read_bytes()), []
    nodes: list[ast.AST] = [*tree.body]
    for node in nodes:  # an import inside a function may or may not have happened yet
        if isinstance(node, ast.If | ast.Try | ast.ExceptHandler | ast.With):
            nodes += ast.iter_child_nodes(node)
        elif isinstance(node, ast.Import):
            imports += [alias.name for alias in node.names]
        elif isinstance(node, ast.ImportFrom) and (module.__package__ or not node.level):
            base = resolve_name("." * node.level + (node.module or ""), module.__package__)
            imports += [base, *(f"{base}.{alias.name}" for alias in node.names)]
    digest = hashlib.sha256(ast.unparse(tree).encode()).hexdigest()[:8]
    return _Source(module.__spec__, digest, imports)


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

    It is for live objects, such as a notebook's class, which has no file to read. Equal digests mean
    the same code and values; where that cannot be told, they differ.
    `code_only` leaves out the data, which running the code may change.
    """
    digest, unvisited = hashlib.sha256(), [root]
    places: dict[int, int] = {}
    for place, value in enumerate(unvisited):  # which grows, and keeps each object alive
        parts: list[Any] = []
        if type(value) is bytes:  # such as an array's, whose repr would be four times its size
            label = hashlib.sha256(value).hexdigest()
        elif type(value) in _ATOMS:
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
        # Playing seeds the generator of a space, which a class may hold.
        entries = {key: item for key, item in value.items() if key != "_np_random"}
        return "dict", [*entries, *entries.values()]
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
