"""pgrun replaces no file that it did not write."""

import json
import os
import shutil
from pathlib import Path

import pytest
from helpers import ROOT

from pgrun.store.results import write_result
from pgrun.store.run import FORMAT, format_of

QUICK = "experiment=plain cores=1 updates=1"


def test_a_result_replaces_only_an_untouched_result(capsys):
    path = Path("results.csv").absolute()
    assert write_result(path, b"1") == write_result(path, b"2") == path
    path.write_text("2, with my notes")
    for content in (b"3", b"4"):
        assert write_result(path, content).name == "results.pgrun.csv"
    Path("results.pgrun.csv").write_text("mine too")
    assert write_result(path, b"5").read_text() == "5"
    assert path.read_text() == "2, with my notes"
    assert Path("results.pgrun.csv").read_text() == "mine too"
    assert "Kept results.csv" in capsys.readouterr().err


def test_results_from_format_1_are_still_replaced(command):
    shutil.copytree(ROOT / "tests/fixtures/format_1/none", "old")
    shutil.copytree(ROOT / "tests/fixtures/format_1/none", "older")
    for folder in ("old", "older", "."):
        Path(folder, "returns.png").write_bytes(b"\x89PNG Matplotlib")
    command("resume older updates=3 plot=false")
    assert format_of(Path("older/config.yaml").read_bytes()) == FORMAT
    for name in ("old/eval.json", "old/returns.png", "older/returns.png"):
        assert write_result(Path(name), b"new") == Path(name)
    assert write_result(Path("returns.png"), b"new").name == "returns.pgrun.png"


@pytest.mark.parametrize("name", ["episodes.csv", "config.yaml", "summary.json"])
def test_a_seeds_directory_that_holds_other_files_is_refused(refusal, name):
    Path("seed_1").mkdir()
    Path("seed_1", name).write_text("mine")
    assert "would be replaced" in refusal(f"{QUICK} num_seeds=2 output_dir=.")
    assert Path("seed_1", name).read_text() == "mine"


def test_a_plan_replaces_no_other_config(train, refusal):
    train(f"{QUICK} output_dir=run")
    Path("project").mkdir()
    Path("project/config.yaml").write_text("mine")
    plan = {"project": Path("run/config.yaml").read_text()}
    Path(".pgrun-plan.json").write_text(json.dumps(plan))
    assert "would be replaced" in refusal("resume .")
    assert Path("project/config.yaml").read_text() == "mine"


def test_another_programs_events_are_left(train, command):
    theirs = Path("events.out.tfevents.1700000000.host.1.0")
    theirs.write_text("mine")
    train(f"{QUICK} output_dir=.")
    command("resume . updates=2")
    assert theirs.read_text() == "mine"


def test_commands_keep_files_that_have_their_results_names(train, command):
    Path("report").mkdir()
    mine = [Path(name) for name in ("results.csv", "report/report.html", "report/curves.png")]
    for path in mine:
        path.write_text("mine")
    run = train(f"{QUICK} num_seeds=2")[0].directory
    mine.append(run / "eval.json")
    mine[-1].write_text("mine")
    for line in ("resume .", "resume .", "report .", "eval . --episodes 1"):
        command(line)
    assert {path.read_text() for path in mine} == {"mine"}
    assert sorted(map(str, Path().glob("results*"))) == ["results.csv", "results.pgrun.csv"]


def test_a_result_that_is_open_in_excel_gets_a_file_beside_it(monkeypatch, capsys):
    path, replace = write_result(Path("results.csv").absolute(), b"old"), os.replace

    def replace_unless_open(source, target):
        if target == path:
            raise PermissionError
        replace(source, target)

    with monkeypatch.context() as excel:
        excel.setattr(os, "replace", replace_unless_open)
        assert write_result(path, b"new").read_bytes() == b"new" and path.read_bytes() == b"old"
    assert "open in another program" in capsys.readouterr().err
    assert write_result(path, b"newer") == path
