"""A ranking compares like with like: one task, the typed budget, and the seeds that it says."""

import shutil
from pathlib import Path

import pytest
from helpers import csv_rows
from written_runs import closing_table, column, run_report, write_run

from pgrun.reports.history import History
from pgrun.reports.options import Options
from pgrun.reports.scoring import rank_training
from pgrun.store.directory import find_runs
from pgrun.store.run import EarlierBudget, Record


def write_sweep(seeds=5, line=""):
    """lr=0.1 starts worse and ends better."""
    for seed in range(seeds):
        write_run("runs/sweep/a", f"lr=0.1 {line}", seed, [0] * 100 + [80 + seed] * 100)
        write_run("runs/sweep/b", f"lr=0.2 {line}", seed, [30 + seed] * 200)


def write_batch_sweep():
    line = "updates=20 steps_per_update="
    write_run("runs/small", f"{line}100", 0, [0] * 100 + [40] * 100, batch=10)
    write_run("runs/large", f"{line}400", 0, [0] * 600 + [90] * 200, batch=40)


def test_a_budget_in_updates_is_ranked_in_updates(command):
    write_batch_sweep()
    rows, output = run_report(command)
    assert column(rows, "iqm") == [90, 40] and column(rows, "solved") == [1, 0]
    assert column(rows, "area") == [22.5, 20] and "at 20 updates" in output
    assert {(row["budget"], row["budget_unit"]) for row in rows} == {("20", "updates")}


def test_curves_run_to_their_ends_on_any_axis(command):
    write_batch_sweep()
    rows, _ = run_report(command, "runs --x episodes")
    assert column(rows, "budget") == [200, 200]
    ends = {row["setting"]: row["x"] for row in csv_rows("out/curves.csv")}
    assert ends == {"steps_per_update=100": "200", "steps_per_update=400": "800"}


def test_real_runs_score_their_final_return_at_a_budget_in_updates(train):
    runs = train("-m experiment=plain updates=3 steps_per_update=100,400 cores=1 output_dir=runs")
    finals = sorted((run.final_return for run in runs), reverse=True)
    assert column(csv_rows("runs/results.csv"), "iqm") == pytest.approx(finals)


def test_updates_csv_is_needed_only_to_place_updates():
    write_sweep(1, "steps=2000 updates=999 steps_per_update=80")
    for path in Path("runs").rglob("updates.csv"):
        path.unlink()
    rows, text = closing_table()
    assert column(rows, "iqm") == [80, 30] and "missing" not in text
    shutil.rmtree("runs")
    write_batch_sweep()
    Path("runs/large/seed_0/updates.csv").unlink()
    rows, text = closing_table()
    assert column(rows, "seeds") == [1, 0] and "updates.csv is missing" in text


def test_of_two_budgets_each_run_is_scored_at_the_one_that_ended_it():
    line = "steps=4000 updates=50"
    write_run("runs/a", f"{line} lr=0.1", 0, [0] * 300 + [70] * 100, length=5)
    write_run("runs/b", f"{line} lr=0.2", 0, [20] * 200, length=20)
    rows, text = closing_table()
    assert column(rows, "iqm") == [70, 20] and column(rows, "unfinished") == [0, 0]
    assert [row["budget_unit"] for row in rows] == ["updates", "steps"]
    assert "4,000 steps or 50 updates, whichever came first" in " ".join(text.split())


@pytest.mark.parametrize("lr", [0.1, 0.3], ids=["same settings and seed", "other settings"])
def test_a_short_trial_is_listed_apart(lr):
    write_sweep()
    before, _ = closing_table()
    write_run("runs/trial", f"lr={lr}", 0, [500] * 5)
    rows, text = closing_table()
    assert [{key: row[key] for key in before[0]} for row in rows[:2]] == before
    assert column(rows, "rank") == [1, 2, None] and column(rows, "budget") == [200, 200, 5]
    assert "Best: lr=0.1." in text and "listed separately" in text


def test_a_short_trial_upsets_no_option(command):
    write_sweep(1)
    write_run("runs/trial", "lr=0.3", 0, [500] * 5)
    rows, _ = run_report(command, "runs --x updates --best-over lr")
    assert column(rows, "iqm") == [80, 500] and column(rows, "rank") == [1, None]
    assert (rows[0]["budget"], rows[0]["budget_unit"]) == ("25", "updates")


def test_abandoned_starts_do_not_move_the_budget():
    write_sweep(1)
    for seed in range(6):
        write_run("runs/abandoned", "lr=0.3 episodes=200", seed, [500] * 8, "interrupted")
    rows, text = closing_table()
    assert column(rows, "iqm") == [80, 30, None] and column(rows, "seeds") == [1, 1, 0]
    assert "seed_5 is at 8 episodes" in text and "0 of 6 (6 unfinished)" in text


def test_a_sweep_over_the_budget_is_ranked_at_each():
    write_sweep(1)
    write_run("runs/sweep/c", "lr=0.1", 0, [0] * 100)
    write_run("runs/sweep/d", "lr=0.2", 0, [30] * 100)
    rows, _ = closing_table()
    assert column(rows, "budget") == [200, 200, 100, 100]
    assert column(rows, "lr") == [0.1, 0.2, 0.2, 0.1] and column(rows, "rank") == [1, 2, 1, 2]


def test_budgets_in_different_units_are_ranked_together_only_on_request(command):
    write_run("runs/a", "episodes=200", 0, [10] * 200)
    write_run("runs/b", "steps=3000", 0, [20] * 200 + [0] * 100)
    assert column(closing_table()[0], "rank") == [None, None]
    rows, _ = run_report(command, "runs --x steps")
    assert column(rows, "iqm") == [20, 10] and column(rows, "budget") == [2000, 2000]


def test_a_run_resumed_past_its_sweep_keeps_its_place():
    write_sweep()
    extended = Record(earlier_budgets=[EarlierBudget({"episodes": 200}, was_spent=True)])
    write_run("runs/sweep/a", "lr=0.1", 4, [0] * 100 + [84] * 100 + [7] * 100, record=extended)
    rows, _ = closing_table()
    assert column(rows, "seeds") == [5, 5, 1] and column(rows, "iqm") == [82, 32, 7]


def test_it_counts_the_seeds_it_scored_and_names_the_rest():
    write_sweep()
    for seed in range(3):
        Path(f"runs/sweep/a/seed_{seed}/episodes.csv").unlink()
    cut = Path("runs/sweep/b/seed_0/episodes.csv")
    cut.write_text("".join(cut.read_text().splitlines(True)[:51]))
    rows, text = closing_table()
    assert column(rows, "seeds") == [2, 4] and column(rows, "not_scored") == [3, 1]
    assert column(rows, "budget") == [200, 200] and "2 of 5" in text
    assert text.count("episodes.csv is missing") == 3 and "ends at episode 50 of 200" in text


def test_a_deleted_summary_changes_nothing():
    write_sweep(1, "stop_at=90")
    write_run("runs/sweep/c", "lr=0.3 stop_at=90 episodes=200", 0, [95] * 100)
    before = closing_table()
    for path in Path("runs").rglob("summary.json"):
        path.unlink()
    assert closing_table() == before


@pytest.mark.parametrize(
    "other",
    [
        "+env.kwargs.demand=8",
        "env.max_episode_steps=7",
        "env.wrappers=[my.Bonus]",
        "env.action_mask=true",
    ],
)
def test_no_winner_is_named_across_tasks(other):
    for seed in range(5):
        write_run("runs/a", "", seed, [seed] * 10)
        write_run("runs/b", other, seed, [100 + seed] * 10)
    rows, text = closing_table()
    assert sorted(column(rows, "iqm")) == [2, 102] and "different tasks" in text
    assert column(rows, "rank") == column(rows, "best_beats") == [None, None] and "Best" not in text


def test_each_task_has_its_own_winner():
    for demand, lr, level in [(1, 0.1, 2), (1, 0.2, 1), (8, 0.1, 70), (8, 0.2, 80)]:
        write_run(f"runs/{demand}_{lr}", f"+env.kwargs.demand={demand} lr={lr}", 0, [level] * 10)
    rows, text = closing_table()
    assert column(rows, "rank") == [1, 2, 1, 2] and column(rows, "lr") == [0.1, 0.2, 0.2, 0.1]
    assert column(rows, "env.kwargs.demand") == [1, 1, 8, 8] and "demand=8, ranked" in text


def test_one_seed_supports_no_claim():
    write_sweep(1)
    rows, text = closing_table()
    assert column(rows, "best_beats") == [None, None] and "lead" not in text
    write_sweep(5)
    rows, text = closing_table()
    assert column(rows, "best_beats") == [None, 1] and "P(best > this)" in text


def test_the_best_run_is_named(refusal):
    write_sweep()
    write_run("runs/0_trial", "lr=0.3", 0, [500] * 5)
    best = Path("runs/sweep/a/seed_4")
    assert f"Best run     {best}\n" in closing_table()[1]
    assert refusal("export runs --output p.pt2").endswith(f"The best is {best}")


@pytest.mark.parametrize(
    ("seeds", "files"), [(1, ["returns.png"]), (2, ["returns.png", "results.csv"])]
)
def test_a_closed_pipe_loses_no_file(seeds, files, train, monkeypatch):
    def closed(*_, **__):
        raise BrokenPipeError

    monkeypatch.setattr("pgrun.text.print", closed, raising=False)
    train(f"episodes=8 num_seeds={seeds} plot=true cores=1 output_dir=runs")
    assert all(Path("runs", name).exists() for name in files)


def test_a_longer_run_from_another_command_is_not_one_more_seed():
    for seed in (0, 1):
        write_run(f"runs/short_{seed}/a", "episodes=200", seed, [100] * 200)
    write_run("runs/long/a", "episodes=2000", 2, [10] * 2000)
    short = next(row for row in closing_table()[0] if row["budget"] == "200")
    assert (short["seeds"], short["iqm"]) == ("2", "100")


def test_a_setting_that_failed_only_later_is_scored_at_an_earlier_budget():
    for seed in (0, 1):
        write_run("runs/a", "gamma=0.99 episodes=1000", seed, [100] * 900, "failed")
        write_run("runs/b", "gamma=0.9 episodes=1000", seed, [10] * 1000)
    (ranking,) = rank_training([*map(History, find_runs(Path("runs")))], Options(at=500))
    assert [row["score"] for row in ranking.rows] == [100, 10]
