"""Nothing is written through a link in a run directory."""

import contextlib
import os
import shutil
from pathlib import Path

import pytest
from helpers import assert_same_run

QUICK = "experiment=plain cores=1"


def symlink(target, path):
    target = Path(target).absolute()
    with contextlib.suppress(OSError):
        os.symlink(target, path, target.is_dir())
    if os.name == "nt" and not os.path.islink(path):
        pytest.skip("Windows makes symbolic links only in Developer Mode")
    assert os.path.islink(path)


@pytest.fixture
def precious():
    path = Path("precious").absolute()
    path.write_text("mine")
    yield path
    assert path.read_text() == "mine"


@pytest.mark.parametrize("link", [symlink, os.link])
def test_links_under_names_that_pgrun_uses(train, command, precious, link):
    train(f"{QUICK} updates=1 output_dir=all/run")
    Path("all/run/.pgrun.lock").unlink(missing_ok=True)
    partials = ("eval.json", "summary.json", "config.yaml", "checkpoint.safetensors")
    for name in (
        "events.out.tfevents.0",
        "eval.json",
        ".pgrun.lock",
        ".pgrun-job-0.lock",
        "../.pgrun.lock",
        ".pgrun-results.json",
        *(f".{name}.partial" for name in partials),
    ):
        link(precious, f"all/run/{name}")
    command("resume all/run updates=2")
    command("eval all/run --episodes 1")
    assert Path("all/run/events.out.tfevents.0").read_text() == "mine"


@pytest.mark.parametrize("name", ["episodes.csv", "updates.csv", "events.out.tfevents.00000.pgrun"])
def test_a_linked_log_is_refused(train, refusal, precious, name):
    train(f"{QUICK} updates=1 output_dir=run")
    for gone in (name, "checkpoint.safetensors"):  # without which every log is emptied
        Path("run", gone).unlink()
    symlink(precious, f"run/{name}")
    assert f"{name} is a link" in refusal("resume run updates=2")


def test_a_copy_made_of_hard_links_resumes_alone(train, command):
    train(f"{QUICK} updates=1 output_dir=run")
    shutil.copytree("run", "copy", copy_function=os.link)
    before = {path: path.read_bytes() for path in Path("run").iterdir()}
    command("resume copy updates=2")
    assert {path: path.read_bytes() for path in Path("run").iterdir()} == before
    assert_same_run("copy", train(f"{QUICK} updates=2")[0].directory)


@pytest.mark.parametrize(("name", "more"), [("seed_1", "num_seeds=2"), ("lr_1", "-m lr=1,2")])
def test_a_linked_directory_is_refused(refusal, name, more):
    for folder in ("elsewhere", "sweep"):
        Path(folder).mkdir()
    symlink("elsewhere", f"sweep/{name}")
    assert "link" in refusal(f"{more} {QUICK} updates=1 output_dir=sweep")
    assert not os.listdir("elsewhere")


def test_a_linked_report_directory_is_refused(train, refusal):
    train(f"{QUICK} updates=1 output_dir=run")
    Path("elsewhere").mkdir()
    symlink("elsewhere", "run/report")
    assert "link" in refusal("report run") and not os.listdir("elsewhere")
