"""Imports run one way, and each package stays ignorant of what it should."""

import ast
import tomllib

import pytest
from helpers import ROOT, python

# A module may import only from its own entry or earlier ones. The longest name that fits counts.
ORDER = """
    text messages version score state config kernels plugins system store envs config.checks
    rollout.batch policy rollout updates estimator plugins.estimator training reports saved runner cli
    __init__ __main__
""".split()  # noqa: SIM905
UNAWARE = {
    "envs": {"pgrun.store"},
    "policy": {"pgrun.store", "gymnasium"},
    "store": {"torch"},
    "rollout": {"pgrun.store"},
    "updates": {"pgrun.store", "gymnasium"},
    "estimator": {"pgrun.store", "gymnasium"},
    "reports": {"pgrun.training"},
}
SOURCES = sorted((ROOT / "pgrun").rglob("*.py"))


def imports(source):
    """Dotted names. `from a import b` gives a.b, since b may be a module."""
    for node in ast.walk(ast.parse(source)):
        if isinstance(node, ast.Import):
            yield from (alias.name for alias in node.names)
        elif isinstance(node, ast.ImportFrom):
            assert not node.level, "imports are absolute"
            yield from (f"{node.module}.{alias.name}" for alias in node.names)


def is_within(name, package):
    return f"{name}.".startswith(f"{package}.")


def rank(name):
    entries = [entry for entry in ORDER if is_within(name, f"pgrun.{entry}")]
    return ORDER.index(max(entries, key=len, default="__init__"))


def forbidden_imports(module, source):
    package = module.split(".")[1]
    unaware = UNAWARE.get(package, set()) | (
        set() if package in ("config", "runner", "cli") else {"hydra", "omegaconf"}
    )
    return [
        name
        for name in imports(source)
        if any(is_within(name, other) for other in unaware)
        or (is_within(name, "pgrun") and rank(name) > rank(module))
    ]


@pytest.mark.parametrize("path", SOURCES, ids=lambda path: str(path.relative_to(ROOT)))
def test_imports_point_one_way(path):
    module = ".".join(path.relative_to(ROOT).with_suffix("").parts)
    assert not forbidden_imports(module, path.read_text())


@pytest.mark.parametrize(
    "line",
    [
        "from pgrun import runner",
        "import pgrun.runner.plan",
        "from pgrun import store",
        "import pgrun",
    ],
)
def test_each_spelling_of_a_forbidden_import_is_caught(line):
    assert forbidden_imports("pgrun.policy.mlp", line)


def test_every_package_ships():
    listed = tomllib.loads((ROOT / "pyproject.toml").read_text())["tool"]["setuptools"]["packages"]
    assert {".".join(path.parent.relative_to(ROOT).parts) for path in SOURCES} <= set(listed)


def test_the_built_in_learner_never_imports_torch():
    code = """
import sys
from pgrun.cli.main import main
for line in ("episodes=16 plot=false output_dir=run", "resume run episodes=24", "eval run --episodes 2"):
    assert main(line.split()) == 0
print("torch" in sys.modules)
"""
    assert python(code).endswith("False\n")
