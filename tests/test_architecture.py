"""Imports run one way, and each room stays ignorant of what it should."""

import ast
import graphlib
import tomllib

import pytest
from helpers import ROOT

# A module may import only from its own line or the lines above.
LAYERS = [
    "errors version text randomness startup stopping state config config_messages locate actions",
    "compiled processes segments episodes plugins",
    "envs policy store",
    "optimiser rollout tally faults",
    "estimator",
    "population keeping recorder training",
    "sweep",
    "analysis",
    "cli __init__ __main__",
]
RANK = {name: rank for rank, line in enumerate(LAYERS) for name in line.split()}
UNAWARE = {
    "envs": {"policy", "store"},
    "policy": {"envs", "store"},
    "store": {"envs", "policy", "torch"},
    "rollout": {"store"},
    "estimator": {"envs", "rollout", "store", "gymnasium"},
    "training": {"store"},
    "analysis": {"training", "recorder"},
}
SOURCES = sorted((ROOT / "pgrun").rglob("*.py"))


def imports(path):
    for node in ast.walk(ast.parse(path.read_text())):
        if isinstance(node, ast.Import):
            yield from (alias.name for alias in node.names)
        elif isinstance(node, ast.ImportFrom):
            yield node.module


def room(path):
    return path.relative_to(ROOT / "pgrun").parts[0].removesuffix(".py")


def rooms_used(path):
    return {name.removeprefix("pgrun.").partition(".")[0] for name in imports(path)}


@pytest.mark.parametrize("path", SOURCES, ids=lambda path: str(path.relative_to(ROOT)))
def test_imports_point_down(path):
    own = {name.split(".")[1] for name in imports(path) if name.startswith("pgrun.")}
    assert all(RANK[name] <= RANK[room(path)] for name in own)
    assert not rooms_used(path) & UNAWARE.get(room(path), set())
    assert room(path) == "cli" or not rooms_used(path) & {"hydra", "omegaconf"}


def test_no_cycles_between_rooms():
    graph = {}
    for path in SOURCES:
        own = {name.split(".")[1] for name in imports(path) if name.startswith("pgrun.")}
        graph.setdefault(room(path), set()).update(own - {room(path)})
    assert set(graphlib.TopologicalSorter(graph).static_order()) == set(RANK)


def test_every_package_ships():
    listed = tomllib.loads((ROOT / "pyproject.toml").read_text())["tool"]["setuptools"]["packages"]
    assert {".".join(path.parent.relative_to(ROOT).parts) for path in SOURCES} <= set(listed)
