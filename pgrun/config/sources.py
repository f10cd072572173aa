"""Digests of the user's own code that a run depends on, so that an edit makes another experiment."""

import ast
import hashlib
import site
import sys
import sysconfig
from importlib.util import resolve_name
from pathlib import Path
from types import ModuleType
from typing import Any, NamedTuple

from pgrun.config.schema import Settings

_LIBRARIES = (sysconfig.get_path("stdlib"), site.getusersitepackages(), *site.getsitepackages())


class _Source(NamedTuple):
    spec: Any  # the module's, which a reload replaces
    digest: str
    imports: list[str]


# A file may be edited while its module stays loaded, so each is read once.
_sources: dict[str, _Source] = {}


def source_digests(settings: Settings, env_modules: tuple[str, ...]) -> dict[str, str]:
    """Of the named modules, and the user's others that they import. Call once they are loaded."""
    unvisited, digests = [*env_modules, *map(_module_name, settings.imports())], {}
    for name in unvisited:
        module = sys.modules.get(name)
        if module and name not in digests and _is_users(module):
            if name not in _sources or _sources[name].spec is not module.__spec__:
                _sources[name] = _read(module)
            digests[name] = _sources[name].digest
            unvisited += _sources[name].imports
    return dict(sorted(digests.items()))


def _module_name(target: str) -> str:
    name = target.partition(":")[0]
    while name and name not in sys.modules:
        name = name.rpartition(".")[0]
    return name


def _is_users(module: ModuleType) -> bool:
    """Not an installed library, and not the calling script, whose edits are mostly to settings."""
    file = getattr(module, "__file__", None) or ""
    if module.__name__.partition(".")[0] in ("pgrun", "__main__") or file.startswith(_LIBRARIES):
        return False
    return file.endswith(".py") and Path(file).is_file()


def _read(module: ModuleType) -> _Source:
    """Comments, layout and line endings do not count."""
    tree, imports = ast.parse(Path(str(module.__file__)).read_bytes()), []
    for node in tree.body:  # an import inside a function may or may not have happened yet
        if isinstance(node, ast.Import):
            imports += [alias.name for alias in node.names]
        elif isinstance(node, ast.ImportFrom):
            base = resolve_name("." * node.level + (node.module or ""), module.__package__)
            imports += [base, *(f"{base}.{alias.name}" for alias in node.names)]
    digest = hashlib.sha256(ast.unparse(tree).encode()).hexdigest()[:8]
    return _Source(module.__spec__, digest, imports)
