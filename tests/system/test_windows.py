"""Windows' shells, code pages, files in use and spawned workers, simulated."""

import builtins
import errno
import io
import os
import signal
import sys
from multiprocessing.connection import Connection
from pathlib import Path
from types import SimpleNamespace
from unittest.mock import DEFAULT, Mock

import pytest
from helpers import assert_same_run

from pgrun import text
from pgrun.store import files
from pgrun.store.logs import logs_at
from pgrun.system.processes import Child, Cores
from pgrun.training import recorder


@pytest.mark.parametrize(
    ("word", "typed"),
    [
        (r"outputs\2025\run", r"outputs\2025\run"),
        ("my runs\\", r'"my runs\\"'),
        ("R&D", '"R&D"'),
        ("gamma=0.9,0.98", '"gamma=0.9,0.98"'),
        ('a"b', '"a""b"'),
        ("", '""'),
    ],
)
def test_quoting(monkeypatch, word, typed):
    monkeypatch.setattr(text, "_IS_WINDOWS", True)
    assert text.for_shell("pgrun", word) == f"pgrun {typed}"


def test_printed_commands_have_double_quotes(monkeypatch, command, refusal):
    monkeypatch.setattr(text, "_IS_WINDOWS", True)
    line = ("experiment=textbook episodes=2 plot=false", "output_dir=my runs")
    assert '--logdir "my runs"' in command(*line).output
    assert refusal(*line).endswith('pgrun resume "my runs"')


@pytest.mark.parametrize(("name", "closed_after"), [("episodes.csv", 4), ("updates.csv", None)])
def test_a_log_open_in_excel_loses_nothing(monkeypatch, train, command, name, closed_after):
    line = "experiment=textbook episodes=8 num_seeds=2 cores=1 checkpoint_seconds=1e-9"
    plain, log = train(line), Path("run/seed_0", name).absolute()
    excel = SimpleNamespace(has_closed=False, refusals=0)

    def open_unless_in_excel(path, mode):
        if path == log and log.exists() and not excel.has_closed:
            excel.refusals += 1
            excel.has_closed = excel.refusals == closed_after
            raise PermissionError(errno.EACCES, "Permission denied")
        return builtins.open(path, mode)

    def close_excel(_):
        assert "finished" in Path("run/seed_1/summary.json").read_text()
        excel.has_closed = True

    def checked_write(checkpoint, write=recorder.write_checkpoint):
        logs_at(checkpoint.path, checkpoint)  # which refuses logs that fall short
        write(checkpoint)

    monkeypatch.setattr(files, "open", open_unless_in_excel, raising=False)
    monkeypatch.setattr(recorder, "time", SimpleNamespace(sleep=close_excel))
    monkeypatch.setattr(recorder, "write_checkpoint", checked_write)
    errors = command(f"{line} plot=false output_dir=run").errors
    assert excel.has_closed and errors.count(f"{name} is open") == 1
    assert_same_run("run/seed_0", plain[0].directory)


def test_a_path_outside_the_code_page_is_printed_with_escapes(monkeypatch, train):
    monkeypatch.setattr(sys, "stdout", io.TextIOWrapper(output := io.BytesIO(), "cp1252"))
    assert train("episodes=2 output_dir=Łodz")[0].status == "finished"
    assert rb"Directory    \u0141odz" in output.getvalue()


def test_a_file_is_replaced_once_its_reader_lets_go(monkeypatch):
    refusals = [PermissionError(errno.EACCES, "Access is denied")] * 2
    monkeypatch.setattr(os, "replace", Mock(wraps=os.replace, side_effect=[*refusals, DEFAULT]))
    files.write_whole(Path("summary.json"), b"new")
    assert Path("summary.json").read_bytes() == b"new" and os.listdir() == ["summary.json"]


@pytest.mark.skipif(os.name == "nt", reason="Windows cannot send Ctrl-C to one process")
def test_ctrl_c_spares_a_spawned_worker_that_is_still_starting():
    child = Child(Cores(2, "spawn"), Connection.send, "started")
    os.kill(child.process.pid, signal.SIGINT)
    assert child.pipe.recv() == "started"
    child.dismiss()
