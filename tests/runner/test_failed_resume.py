"""A resume that fails leaves a finished run as it was."""

import os
from pathlib import Path

import pytest
import toys
from gymnasium import spaces
from helpers import assert_same_run, summary

from pgrun.store.files import StorageError

COUNTER = "experiment=plain env=gym env.id=toys:Counter-v0 cores=1"
RESUME = "resume run --trust updates=6"


def contents(folder):
    files = [path for path in Path(folder).iterdir() if path.is_file()]
    return {path.name: path.read_bytes() for path in files if not path.name.startswith(".")}


def fail_after(patch, episodes, error=ZeroDivisionError):
    reset = toys.Counter.reset

    def failing(self, **options):
        failing.calls += 1
        if failing.calls > episodes:
            raise error("broken")
        return reset(self, **options)

    failing.calls = 0
    patch.setattr(toys.Counter, "reset", failing)


@pytest.mark.parametrize("fault", ["first batch", "other spaces"])
def test_it_is_put_back_to_the_byte(train, command, monkeypatch, fault):
    train(f"{COUNTER} updates=2 output_dir=run")
    before, names = contents("run"), set(os.listdir("run"))
    with monkeypatch.context() as patch:
        if fault == "other spaces":
            patch.setattr(toys.Counter, "action_space", spaces.Discrete(3))
        else:
            fail_after(patch, 0)
        errors = command(RESUME, status=1).errors
    assert "restored to its earlier, finished state" in errors
    assert ("does not fit" if fault == "other spaces" else "broken") in errors
    assert contents("run") == before and set(os.listdir("run")) == names
    command(RESUME)
    assert not list(Path("run").glob(".pgrun-finished*"))
    assert_same_run("run", train(f"{COUNTER} updates=6")[0].directory)


def test_a_later_failure_keeps_the_further_training_too(train, command, monkeypatch):
    train(f"{COUNTER} updates=2 output_dir=run")
    before = contents("run")
    with monkeypatch.context() as patch:
        fail_after(patch, 20)
        errors = command(RESUME, status=1).errors
    assert ".failed-resume" in errors and contents("run") == before
    assert summary("run/.failed-resume")["updates"] == 4
    command("resume run/.failed-resume --trust")
    assert_same_run("run/.failed-resume", train(f"{COUNTER} updates=6")[0].directory)


def test_a_failure_after_an_interruption_still_goes_back(train, command, monkeypatch):
    train(f"{COUNTER} updates=2 output_dir=run")
    before = contents("run")
    for error, line, status in (
        (KeyboardInterrupt, RESUME, 130),
        (OSError, "resume run --trust", 1),
    ):
        with monkeypatch.context() as patch:
            fail_after(patch, 0, error)
            command(line, status=status)
        assert not list(Path("run").glob("*/*tfevents*"))
    assert contents("run") == before


def test_after_a_full_disk_the_advice_repeats_the_budget(train, command, monkeypatch):
    train(f"{COUNTER} updates=2 num_seeds=2 output_dir=run")
    before = contents("run/seed_1")
    fail_after(monkeypatch, 0, StorageError)
    errors = command(RESUME, status=2).errors
    assert errors.endswith("pgrun resume run --trust updates=6\n")
    assert contents("run/seed_1") == before
