"""Reports, on runs whose returns are written by the test."""

import functools
import re
from functools import partial
from pathlib import Path

import numpy as np
import pytest
from helpers import csv_rows
from hypothesis import given
from hypothesis import strategies as st
from written_runs import column, run_report, write_run

from pgrun.reports import statistics


@pytest.fixture
def report(command):
    return functools.partial(run_report, command)


def test_known_answers(report):
    for seed, level in enumerate([0, 10, 20, 30, 40, 60, 70, 1000]):
        write_run("runs/a", "lr=0.1", seed, [0] * 100 + [level] * 100)
        write_run("runs/b", "lr=0.2", seed, [30] * 200)
    rows, output = report()
    assert column(rows, "lr") == [0.1, 0.2] and column(rows, "iqm") == [37.5, 30]
    assert column(rows, "area") == [18.75, 30] and column(rows, "solved") == [3 / 8, 0]
    assert column(rows, "steps_to_solve") == [None, None] and column(rows, "best_beats") == [
        None,
        4.5 / 8,
    ]
    assert (
        column(rows, "iqm_low")[0] < 30
        and column(rows, "iqm_high")[1] is None
        and "not a clear lead" in output
    )


def test_a_sweep_in_progress_is_ranked_as_far_as_it_has_come(report):
    write_run("runs/long", "lr=0.1", 0, [10] * 200 + [99] * 200)
    write_run("runs/short", "lr=0.2 episodes=400", 0, [20] * 200, "running", length=20)
    write_run("runs/waiting", "lr=0.2 episodes=400", 1, [], "pending")
    rows, output = report()
    assert column(rows, "iqm") == [20, 10] and column(rows, "budget") == [200, 200]
    assert (
        column(rows, "unfinished") == [2, 0]
        and "Too few seeds" in output
        and column(rows, "iqm_low") == [None, None]
    )
    rows, _ = report("runs --x steps")
    assert column(rows, "iqm") == [99, 20] and column(rows, "steps_to_solve") == [2450, None]


def test_a_run_that_stopped_at_its_goal_keeps_its_score(report):
    write_run("runs/a", "stop_at=50 lr=0.1 episodes=300", 0, [60] * 100)
    write_run("runs/b", "stop_at=50 lr=0.2", 0, [5] * 200 + [40] * 100)
    rows, _ = report()
    assert (
        column(rows, "budget") == [300, 300]
        and column(rows, "iqm") == [60, 40]
        and column(rows, "area")[0] == 60
    )


def test_failed_seeds_cannot_flatter_a_setting(report):
    for seed in range(4):
        write_run("runs/steady", "lr=0.1", seed, [1] * 100 + [50] * 100)
        write_run(
            "runs/risky",
            "lr=0.2 episodes=200",
            seed,
            [90] * (20 if seed else 200),
            "failed" if seed else "finished",
        )
    rows, _ = report()
    assert (
        column(rows, "iqm") == [50, 1]
        and column(rows, "failed") == [0, 3]
        and column(rows, "budget") == [200, 200]
    )


def test_no_seed_counts_twice(report):
    for folder in ("runs/first", "runs/again"):
        write_run(folder, "device=cpu" if "again" in folder else "", 0, [1] * 10)
    rows, output = report("runs runs/first")
    assert column(rows, "seeds") == [1] and "1 left out" in output


def test_one_seed_with_two_curves_is_no_repeat(report):
    for seed in range(2):
        write_run("runs/before", "", seed, [1] * 10)
        write_run("runs/edited_data", "", seed, [5] * 10)
    rows, output = report()
    assert sorted(column(rows, "iqm")) == [1, 5] and column(rows, "seeds") == [2, 2]
    assert "left out" not in output and "Best:" not in output


def test_environments_are_ranked_apart(report):
    write_run("runs/a", "env=cartpole", 0, [100] * 10)
    write_run("runs/b", "env=acrobot", 0, [-100] * 20)
    assert column(report()[0], "rank") == [1, 1]


def test_best_over_and_the_files(report, refusal):
    for gamma, lr, level in [(0.9, 0.1, 1), (0.9, 0.2, 4), (1, 0.1, 3), (1, 0.2, 2)]:
        write_run(f"runs/{gamma}_{lr}", f"gamma={gamma} lr={lr}", 0, [level] * 50)
    rows, _ = report("runs --best-over lr")
    assert column(rows, "lr") == [0.2, 0.1] and column(rows, "iqm") == [4, 3]
    figures = {
        f"{name}.{kind}" for name in ("curves", "ranking", "heat_map") for kind in ("png", "pdf")
    }
    assert {path.name for path in Path("out").iterdir()} == figures | {
        ".pgrun-results.json",
        "report.html",
        "results.csv",
        "curves.csv",
    }
    assert set(re.findall(r'(?:src|href)="(.{5})', Path("out/report.html").read_text())) == {
        "data:"
    }
    assert set(column(csv_rows("out/curves.csv"), "iqm")) == {4, 3}
    assert "does not vary" in refusal("report runs --best-over seed")


def test_any_logged_metric_can_be_plotted(train, report, refusal):
    train("num_seeds=2 episodes=16 output_dir=runs")
    report("runs --metric entropy")
    values = column(csv_rows("out/curves_train_entropy.csv"), "iqm")
    assert values and all(0.3 < value <= np.log(2) for value in values)
    assert "train/entropy" in refusal("report runs --metric train/entrop")


def test_users_text_stays_text(report):
    for index, text in enumerate(["=1+1", "<script>$_$"]):
        write_run(f"runs/{index}", f"+env.kwargs.name='{text}'", 0, [index] * 5)
    assert [row["env.kwargs.name"] for row in report()[0]] == ["<script>$_$", "'=1+1"]
    assert "<script>" not in Path("out/report.html").read_text()


def test_logs_saved_again_on_windows_or_still_being_written(report, refusal):
    path = write_run("runs", "", 0, [1.5, 2.5]) / "episodes.csv"
    clean = path.read_text()
    path.write_text(clean.rstrip(), "utf-8-sig", newline="\r\n")
    assert column(report()[0], "iqm") == [2.5]
    write_run("runs", "", 0, [1.5, 2.5], "running")
    path.write_text(clean + "3,30,9")
    assert column(report()[0], "iqm") == [2.5]
    path.write_text(clean.replace("steps", "time"))
    assert "no line names the columns" in refusal("report runs")


@given(
    st.lists(st.integers(-5, 5), min_size=1, max_size=30),
    st.lists(st.integers(-5, 5), min_size=1, max_size=30),
)
def test_statistics_match_scipy(first, second):
    from scipy import stats

    first, second = np.array(first, float), np.array(second, float)
    references = {
        "iqm": partial(stats.trim_mean, proportiontocut=0.25),
        "mean": np.mean,
        "median": np.median,
    }
    (counts,) = statistics.resampled_counts(len(first), 3)
    for name, reference in references.items():
        assert statistics.STATISTICS[name](first) == pytest.approx(reference(first))
        by_hand = [reference(np.sort(first).repeat(row)) for row in counts]
        if (count := len(first)) >= statistics.FEWEST_FOR_INTERVAL:
            widening = (count / (count - 1)) ** 0.5 * stats.t.ppf(0.975, count - 1) / 1.96
            spread = statistics.bootstrap(first, statistics.STATISTICS[name], 3) - reference(first)
            expected = widening * (np.array(by_hand) - reference(first))
            assert spread == pytest.approx(expected, rel=3e-3, abs=1e-9)
    pairs = np.sign(first[:, None] - second)
    assert statistics.chance_of_beating(first, second) == pytest.approx((pairs.mean() + 1) / 2)


def test_intervals_cover_the_truth_about_95_times_in_100():
    low, high = statistics.interval(
        np.random.default_rng(0).normal(size=(400, 30)), statistics.STATISTICS["iqm"], 500
    )
    assert 0.9 < ((low < 0) & (high > 0)).mean() < 0.98


def test_no_curve_starts_before_its_first_measurement(train, report):
    train("episodes=64 eval_every=32 output_dir=runs")
    report("runs --metric eval/return")
    assert min(column(csv_rows("out/curves_eval_return.csv"), "x")) == 32
