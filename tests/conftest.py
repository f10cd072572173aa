import sys
from typing import NamedTuple

import pytest
from helpers import IMPORTABLE
from hypothesis import settings

import pgrun
from pgrun.cli.main import main
from pgrun.plugins.generators import repeatable_numerics

sys.path += IMPORTABLE
settings.register_profile("quick", max_examples=40, deadline=None, derandomize=True, database=None)
settings.load_profile("quick")


@pytest.fixture(autouse=True)
def _own_directory(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


@pytest.fixture
def one_thread():
    with repeatable_numerics(uses_torch=True):
        yield


@pytest.fixture
def train():
    """Train in this process from one line of arguments."""
    return lambda line: pgrun.train(["plot=false", *line.split()])


class Printed(NamedTuple):
    output: str
    errors: str


@pytest.fixture
def command(capsys):
    """Run a pgrun command in this process. It must end with `status`."""

    def run(line, *more, status=0):
        capsys.readouterr()
        found, printed = main([*line.split(), *map(str, more)]), Printed(*capsys.readouterr())
        assert found == status, printed.errors
        return printed

    return run


@pytest.fixture
def refusal(command):
    """Run a command that must be refused in one line, and give that line."""

    def run(line, *more):
        errors = command(line, *more, status=2).errors
        lines = [line for line in errors.splitlines() if not line.startswith("Compiling")]
        assert len(lines) == 1, errors
        return lines[0]

    return run
