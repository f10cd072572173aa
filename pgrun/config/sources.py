"""Digests of the user's own code that a run depends on, so that an edit makes another experiment."""

import ast
import hashlib
import os
import re
import sys
import sysconfig
from importlib.util import resolve_name
from pathlib import Path
from types import ModuleType
from typing import Any, NamedTuple

from pgrun.config.schema import Settings
from pgrun.errors import UsageError

_STANDARD_LIBRARY = sysconfig.get_path("stdlib")
# Lists the variables that hydra.job.env_set gave this job.
JOB_VARIABLES = "PGRUN_JOB_VARIABLES"


class _Source(NamedTuple):
    spec: Any  # the module's, which a reload replaces
    digest: str
    imports: list[str]


# A file may be edited while its module stays loaded, so each is read once.
_sources: dict[str, _Source] = {}


def source_digests(settings: Settings, env_modules: tuple[str, ...]) -> dict[str, str]:
    """Of the named modules, and the user's others that they import. Call once they are loaded."""
    digests = module_digests([*env_modules, *map(_module_name, settings.imports())])
    for name in os.environ.get(JOB_VARIABLES, "").split():
        if not re.search("^CUDA_|_THREADS$", name):  # which say only where a job runs
            digests[f"${name}"] = _variable_digest(name)
    return dict(sorted(digests.items()))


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


def _variable_digest(name: str) -> str:
    """Too short to give a secret away."""
    return hashlib.sha256(repr(os.environ.get(name)).encode()).hexdigest()[:4]


def check_variables(sources: dict[str, str], folder: Path) -> None:
    """Refuse to play a run's environment without the variables that it was trained with."""
    for key, digest in sources.items():
        if key.startswith("$") and _variable_digest(key[1:]) != digest:
            raise UsageError(
                f"{folder} was trained with hydra.job.env_set.{key[1:]}, whose value is not saved. "
                f"Set {key[1:]} to that value in the shell."
            )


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
