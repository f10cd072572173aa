"""Never lose a run."""

import os
import random
import shutil
import signal
import subprocess
import sys
import time
from pathlib import Path

import numpy as np
import pytest
import safetensors.numpy
from helpers import (
    BASELINES,
    ROOT,
    assert_same_run,
    board_scalars,
    csv_rows,
    environment,
    posix_only,
    shell,
    start,
    summary,
    wait_until,
)

import pgrun
from pgrun.kernels.randomness import EVALUATION, derived_seed
from pgrun.store import directory
from pgrun.store.checkpoint import read_checkpoint
from pgrun.store.run import Run
from pgrun.store.tables import read_table

LONG = "experiment=textbook episodes=1e9 plot=false"


def has_checkpoint(folder):
    return lambda: any(Path(folder).rglob("checkpoint.safetensors"))


def living_members(group):
    states = subprocess.run(
        ["ps", "-A", "-o", "pgid=,stat="], capture_output=True, text=True
    ).stdout
    return [
        line for line in states.splitlines() if int(line.split()[0]) == group and "Z" not in line
    ]


@pytest.mark.parametrize(
    "line",
    [
        *(f"baseline={name} num_seeds=3 cores=1" for name in BASELINES),
        "env=pendulum steps_per_update=500 normalize_observations=true eval_every=8 optimizer=sgd lr=1e-5",
        "update=per_step episodes_per_update=1 baseline=value",
        "update=natural baseline=running",
        "update=clipped clipped.epochs=2 shared_start=true group_size=4 weights._target_=ideas.Grpo loss._target_=ideas.LogitPenalty",
        "net.compiled=false baseline=value steps_per_update=150",
        "baseline._target_=ideas.TimeBaseline loss._target_=ideas.LogitPenalty net._target_=toys.NoisyNet",
    ],
)
def test_a_larger_budget_continues_exactly_after_a_move(train, command, line):
    whole = train(f"experiment=plain {line} updates=18 output_dir=whole")
    train(f"experiment=plain {line} updates=7 output_dir=part")
    Path("part").rename("moved")
    command("resume moved updates=18 --trust")
    for run in whole:
        assert_same_run(
            run.directory,
            "moved" / run.directory.relative_to(Path("whole").absolute()),
            budget_differs=True,
        )


@pytest.mark.parametrize(
    "line",
    [
        "experiment=textbook episodes=5000",
        "-m baseline=running,value lr=0.01,0.02 num_seeds=2 episodes=800",
        "env.compiled=false episodes=400",
    ],
)
def test_kill_9_then_resume(train, command, line):
    whole, chance = train(f"{line} output_dir=whole"), random.Random(0)
    process = start(f"{line} output_dir=killed checkpoint_seconds=0.05 plot=false")
    wait_until(has_checkpoint("killed"))
    time.sleep(chance.uniform(0, 0.1))
    process.kill()
    assert process.wait() == (1 if os.name == "nt" else -signal.SIGKILL)
    wait_until(lambda: os.name == "nt" or not living_members(process.pid), 10)
    command("resume killed")
    for run in whole:
        resumed = "killed" / run.directory.relative_to(Path("whole").absolute())
        assert_same_run(run.directory, resumed)
        assert board_scalars(resumed, "episode/return") == board_scalars(
            run.directory, "episode/return"
        )


def test_a_kill_while_the_sweep_is_being_laid_out(train, command, monkeypatch):
    write = Run.write
    with monkeypatch.context() as patch, pytest.raises(SystemExit):
        patch.setattr(Run, "write", lambda run: write(run) if run.settings.seed < 2 else sys.exit())
        train("num_seeds=4 episodes=8 output_dir=sweep")
    command("resume sweep")
    assert [summary(f"sweep/seed_{seed}")["status"] for seed in range(4)] == ["finished"] * 4


@posix_only
@pytest.mark.parametrize(("name", "seeds"), [("SIGINT", 1), ("SIGTERM", 3), ("SIGUSR2", 1)])
def test_a_signal_saves_and_a_live_directory_is_refused(refusal, name, seeds):
    number = signal.Signals[name]
    process = start(
        f"{LONG} num_seeds={seeds} output_dir=all/run",
        preexec_fn=lambda: signal.signal(signal.SIGINT, signal.SIG_DFL),
    )
    try:
        wait_until(lambda: len(list(Path("all").rglob("updates.csv"))) == seeds)
        folder = next(Path("all").rglob("updates.csv")).parent
        for line in (f"resume {folder}", "resume all", "output_dir=all/run"):
            assert "still running" in refusal(line)
        os.killpg(process.pid, number)
        output = process.communicate(timeout=60)[0]
    finally:
        process.kill()
    assert process.returncode in (-number, 128 + number)
    assert "pgrun resume all/run" in output and "Traceback" not in output
    assert summary(folder)["status"] == "interrupted"
    assert (
        read_checkpoint(folder).counts[0] == len(read_table(folder / "episodes.csv")["steps"]) > 0
    )


@posix_only
def test_the_previous_handler_runs_after_the_save_and_may_let_training_go_on(train):
    """As submitit's does: it requeues on SIGUSR2, and ignores SIGTERM."""
    code = """
import json, os, signal, threading, pgrun
signal.signal(signal.SIGUSR2, lambda *_: print("handler saw", json.load(open("run/summary.json"))["status"]))
def signal_soon():
    while not os.path.exists("run/summary.json"): pass
    os.kill(os.getpid(), signal.SIGUSR2)
threading.Thread(target=signal_soon).start()
pgrun.train(["experiment=textbook", "output_dir=run", "plot=false"])
"""
    done = subprocess.run(
        [sys.executable, "-c", code], capture_output=True, text=True, env=environment()
    )
    assert "handler saw interrupted" in done.stdout, done.stderr
    assert_same_run("run", train("experiment=textbook")[0].directory)


@posix_only
def test_a_job_that_slurm_requeues_continues(train, refusal, monkeypatch):
    line = "experiment=textbook episodes=1500 plot=false output_dir=run"
    process = start(f"{line} checkpoint_seconds=0.05")
    wait_until(has_checkpoint("run"))
    process.send_signal(signal.SIGUSR2)
    process.wait()
    first_sitting = next(Path("run").glob("events*"))
    size = first_sitting.stat().st_size
    monkeypatch.setenv("SLURM_RESTART_COUNT", "1")
    assert "already holds" in refusal(f"{line} lr=0.5")
    assert_same_run(
        train(line)[0].directory, train("experiment=textbook episodes=1500")[0].directory
    )
    assert first_sitting.stat().st_size == size


def test_a_full_disk_is_reported_and_loses_nothing(train, command):
    resource = pytest.importorskip("resource")
    train("experiment=textbook episodes=10 output_dir=run")
    good, room = Path("run/checkpoint.safetensors").read_bytes(), 20_000
    full = shell(
        "resume run episodes=20",
        preexec_fn=lambda: resource.setrlimit(resource.RLIMIT_FSIZE, (room, room)),
    )
    assert full.returncode == 2 and full.stderr.count("\n") == 1 and "Cannot write" in full.stderr
    assert Path("run/checkpoint.safetensors").read_bytes() == good
    command("resume run episodes=20")
    assert_same_run(
        "run", train("experiment=textbook episodes=20")[0].directory, budget_differs=True
    )


def test_finished_runs_are_left_alone(train, command, refusal):
    train("episodes=16 output_dir=run")
    stamp = Path("run/checkpoint.safetensors").stat().st_mtime_ns
    assert "Every run has finished" in command("resume run").output
    assert "already reached 16" in refusal("resume run episodes=8")
    assert "several values" in refusal("resume run episodes=32 steps=1,000")
    assert "cannot change lr" in refusal("resume run lr=0.1")
    assert Path("run/checkpoint.safetensors").stat().st_mtime_ns == stamp


def test_a_larger_budget_puts_a_decayed_rate_on_the_new_line(train, command):
    train("lr=0.01 lr_decay=true updates=2 output_dir=run")
    command("resume run updates=5")
    assert read_table(Path("run/updates.csv"))["train/lr"].tolist() == [
        0.01,
        0.005,
        0.006,
        0.004,
        0.002,
    ]


def flip_a_bit(content):
    return content[:-50] + bytes([content[-50] ^ 1]) + content[-49:]


@pytest.mark.parametrize(
    ("name", "damage", "expected"),
    [
        ("checkpoint.safetensors", lambda content: content[:-100], "damaged"),
        ("checkpoint.safetensors", flip_a_bit, "checksum"),
        ("checkpoint.safetensors", lambda _: b"\x80\x04pickle", "damaged"),
        (
            "checkpoint.safetensors",
            lambda _: safetensors.numpy.save({"x": np.ones(1)}),
            "not written by pgrun",
        ),
        (
            "checkpoint.safetensors",
            lambda content: content.replace(b'format":"4', b'format":"9'),
            "Upgrade pgrun",
        ),
        ("config.yaml", lambda content: content.replace(b"format 4", b"format 9"), "Upgrade pgrun"),
        (
            "config.yaml",
            lambda content: content.replace(b"gamma: 0.99", b"gamma: 0.5"),
            "trained with gamma=0.99",
        ),
        ("episodes.csv", lambda content: content.replace(b"\n16,", b"\n61,"), "episodes.csv"),
        ("summary.json", lambda _: b"{", "damaged"),
    ],
)
def test_damaged_files_are_refused_and_nothing_changes(train, refusal, name, damage, expected):
    train("episodes=16 output_dir=run")
    Path("run", name).write_bytes(damage(Path("run", name).read_bytes()))
    before = {path: path.read_bytes() for path in Path("run").iterdir()}
    assert expected in refusal("resume run episodes=32")
    assert {path: path.read_bytes() for path in Path("run").iterdir()} == before


@pytest.mark.parametrize(
    ("fault", "expected"),
    [("reward", "a reward was nan"), ("observation", "an observation was inf")],
)
def test_a_bad_number_stops_the_run_and_keeps_the_last_good_checkpoint(train, fault, expected):
    line = "env=gym env.id=toys:Counter-v0 episodes=80 lr_decay=false cores=1"
    (run,) = train(f"{line} +env.kwargs.fault={fault}")
    assert (run.status, run.error) == ("failed", f"In episode 20, {expected}.")
    assert_same_run(run.directory, train(f"{line} episodes=16")[0].directory, budget_differs=True)


def test_an_exception_in_the_environment_keeps_its_traceback(command):
    errors = command(
        "env=gym env.id=toys:Counter-v0 +env.kwargs.fault=exception episodes=80 cores=1 output_dir=run",
        status=1,
    ).errors
    assert "toys.py" in errors and "ZeroDivisionError: the toy broke" in errors
    assert summary("run")["status"] == "failed" and read_checkpoint(Path("run")).counts[0] == 16


def test_a_format_1_run_opens_whole(command):
    shutil.copytree(ROOT / "tests/fixtures/format_1/pendulum", "old")
    before = Path("old/episodes.csv").read_text()
    policy = pgrun.load("old")
    assert policy.act(np.array([0.6, 0.8, 1.0]), greedy=True) == pytest.approx(0.05661, abs=1e-5)
    assert not pgrun.load("old", 0).network[0].weight.equal(policy.network[0].weight)
    for line in ("eval old --episodes 2 --checkpoint best", "report old", "resume old updates=4"):
        command(line)
    assert (
        Path("old/episodes.csv").read_text().startswith(before) and summary("old")["episodes"] == 8
    )
    assert len(board_scalars("old", "episode/return")) == 8


def test_a_plan_cannot_write_outside_its_directory():
    Path("theirs").mkdir()
    Path("theirs/.pgrun-plan.json").write_text('{"../mine": {}}')
    with pytest.raises(pgrun.UsageError, match="outside"):
        directory.finish_laying_out(Path("theirs"))


def test_a_passing_fault_in_users_code_loses_nothing(train, command):
    line = "experiment=plain loss._target_=toys.FlakyLoss updates=8"
    Path("fail").touch()
    (run,) = train(f"{line} output_dir=run")
    assert (run.status, run.episodes) == ("failed", 32)
    command("resume run --trust")
    assert_same_run("run", train(line)[0].directory)


def test_an_exception_in_an_evaluation_keeps_the_training(train):
    reset = derived_seed(0, EVALUATION, 2 * 10) >> 33  # the first episode of the first evaluation
    line = f"env=gym env.id=toys:Counter-v0 +env.kwargs.fault=exception +env.kwargs.only_seed={reset} episodes=40 cores=1"
    assert train(line)[0].status == "finished"
    (run,) = train(f"{line} eval_every=16")
    assert run.status == "failed" and read_checkpoint(run.directory).counts[0] == 16


def test_a_closed_pipe_does_not_stop_training(train, monkeypatch):
    def closed(text, **_):
        if "%" in text:
            raise BrokenPipeError

    monkeypatch.setattr("pgrun.runner.progress._PLAIN_LINE_SECONDS", 0)
    monkeypatch.setattr("pgrun.text.print", closed, raising=False)
    assert train("episodes=16")[0].status == "finished"


def test_seeds_that_had_stopped_stay_with_their_setting(train, command):
    runs = train("experiment=textbook episodes=250 stop_at=70 num_seeds=10 output_dir=runs")
    assert 0 < sum(run.episodes < 250 for run in runs) < 10
    command("resume runs episodes=300")
    command("report runs")
    rows = csv_rows("runs/report/results.csv")
    assert [(row["seeds"], row["budget"]) for row in rows] == [("10", "300")]
