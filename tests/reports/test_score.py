"""The score follows the policy: one window for summaries, tables, curves, TensorBoard and `best`."""

import json
import tracemalloc
from pathlib import Path

import gymnasium as gym
import numpy as np
import pytest
from everyday import Base
from helpers import board_scalars, csv_rows, score_of, settings_for, summary
from hypothesis import given
from hypothesis import strategies as st
from written_runs import closing_table, column, write_run

import pgrun
from pgrun.reports import statistics
from pgrun.rollout.batch import Batch
from pgrun.training.counters import Counters

E = "experiment=plain cores=1 env=gym env.id=test_score:"


class Scripted(Base):
    """Episode n has the nth length and return, round and round."""

    def __init__(self, lengths=(1,), returns=None):
        super().__init__()
        self.lengths, self.returns = lengths, returns

    def reset(self, **options):
        self.length = self.lengths[self.resets % len(self.lengths)]
        return super().reset(**options)

    def reward(self, action):
        number = self.resets - 1
        return (
            0.0 if self.t else self.returns[number % len(self.returns)] if self.returns else number
        )


@pytest.mark.parametrize(
    ("lengths", "episodes", "covered"),
    [([1], 1000, 100), ([30], 40, 8), ([1], 10_000, 200), ([9] * 400 + [1] * 800, 1200, 100)],
    ids=["the last 100", "a fifth", "2%", "lengths that shrink"],
)
def test_everything_shows_the_same_score(command, lengths, episodes, covered):
    listed = str(lengths).replace(" ", "")
    line = f"{E}Scripted +env.kwargs.lengths={listed} episodes={episodes} episodes_per_update=20"
    output = command(f"{line} plot=false output_dir=run").output
    expected = episodes - (covered + 1) / 2
    assert summary("run")["final_return"] == expected
    assert board_scalars("run", "Return/final_return")[-1][1] == expected
    report = pgrun.report("run")
    assert report.rows[0]["iqm"] == expected
    assert all(f"of the last {covered} episodes" in text for text in (output, str(report)))


@given(st.lists(st.integers(1, 40), min_size=1, max_size=9), st.integers(1, 90), st.integers(1, 40))
def test_the_counters_follow_the_definition(lengths, updates, batch):

    count, rng = updates * batch, np.random.default_rng(0)
    lengths = np.resize(np.repeat(lengths, count // len(lengths) + 1), count)
    returns, counters = rng.normal(size=count), Counters([settings_for("")])
    for first in range(0, count, batch):
        own = slice(first, first + batch)
        fields = {
            "lengths": lengths[own],
            "episode_returns": returns[own],
            "counts": np.array([batch]),
        }
        counters.add(Batch(**dict.fromkeys(Batch._fields) | fields))
        if first == updates // 2 * batch:
            counters.load_state(counters.state())
    assert counters.score[0] == pytest.approx(score_of(returns, lengths.tolist()))
    assert counters.table["recent_return"][0] == pytest.approx(returns[-100:].mean())


def test_a_slow_starter_that_ends_higher_wins():
    for seed in range(5):
        write_run("runs/quick", "lr=0.1", seed, [60 + seed] * 60)
        write_run("runs/slow", "lr=0.2", seed, np.linspace(0, 100, 60) + seed)
    rows, text = closing_table()
    assert column(rows, "lr") == [0.2, 0.1] and "a clear lead" in text


def test_the_curve_of_a_few_long_episodes_follows_them():
    write_run("runs", "", 0, [0] * 25 + [100] * 25, length=9000)
    x, y = pgrun.report("runs").figures["curves"].axes[0].lines[0].get_data()
    assert y[x < 20] == pytest.approx(0) and y[x > 31] == pytest.approx(100)


def test_solved_and_stop_at_keep_to_100_episodes(train):
    (run,) = train(f"{E}Scripted episodes=900 episodes_per_update=1 stop_at=150")
    assert run.episodes == 201 and run.final_return == 180


def test_one_huge_return_leaves_later_scores_alone(train):
    returns = str([-1e18] + [3] * 399).replace(" ", "").replace("e+", "e")
    (run,) = train(f"{E}Scripted +env.kwargs.returns={returns} episodes=400")
    report = pgrun.report(run)
    assert run.final_return == report.rows[0]["iqm"] == 3
    assert board_scalars(run.directory, "Return/final_return")[-1][1] == 3
    assert report.figures["curves"].axes[0].lines[0].get_ydata()[-50:] == pytest.approx(3)


def test_a_point_before_any_episode_has_ended_is_refused(refusal):
    write_run("runs", "steps=5000", 0, [1] * 10, length=500)
    assert "no episode ends before 500 steps" in refusal("report runs --at 100")


@pytest.mark.parametrize("name", statistics.STATISTICS)
def test_an_interval_of_five_seeds_covers_95_percent(name):
    values = np.random.default_rng(0).normal(size=(2000, 5))
    low, high = statistics.interval(values, statistics.STATISTICS[name])
    assert 0.93 < np.mean((low < 0) & (high > 0)) < 0.99


def test_best_is_not_a_lucky_first_batch(train):
    """Half of these runs begin with a batch that scores above the policy's mean."""
    for run in train(f"{E}Coin episodes_per_update=2 episodes=3000 baseline=running num_seeds=8"):
        assert pgrun.evaluate(run, checkpoint="best", episodes=200)[0]["mean_return"] > 0.6


class Coin(Base):
    def __init__(self):
        super().__init__(length=1)

    def reward(self, action):
        return float(np.random.random() < (0.3, 0.8)[action])


def test_best_survives_a_fine_tuning_that_wrecks_the_policy(train):
    train("episodes=800 output_dir=good")
    runs = train("experiment=plain init.from=good lr=0.3 updates=12 num_seeds=4")
    scores = {
        which: [one["mean_return"] for one in pgrun.evaluate(runs, checkpoint=which, episodes=20)]
        for which in ("0", "best", "last")
    }
    assert min(scores["last"]) < 100 and min(scores["best"]) > 0.98 * min(scores["0"])


def test_eval_ranks_a_sweep_as_training_does(train, command):
    """What wins in training loses on the held-out task."""
    line = f"{E}Side init.output_scale=0 init.bias=[30,0],[0,30] updates=1 num_seeds=11"
    train(f"-m {line} output_dir=runs")
    assert csv_rows("runs/results.csv")[0]["init.bias"] == "[30,0]"
    output = command("eval runs --trust --episodes 3 +env.kwargs.pays=1").output
    rows = csv_rows("runs/eval_results_pays_1.csv")
    assert [(row["init.bias"], row["seeds"]) for row in rows] == [
        ("[0,30]", "11"),
        ("[30,0]", "11"),
    ]
    assert "ranked by the mean return of 3 new episodes" in output and "a clear lead" in output
    assert Path(output.split()[-1]).parent.name == "init.bias_0x30"
    assert len(csv_rows("runs/eval_runs_pays_1.csv")) == 22 and output.count("seed_") == 1


class Side(Base):
    def __init__(self, pays=0):
        super().__init__()
        self.pays = pays

    def reward(self, action):
        return (action == self.pays) + 0.1 * np.random.random()


def test_eval_ranks_runs_together_that_trained_on_other_tasks(train, command):
    train(f"-m {E}Side +env.kwargs.pays=0,1 lr=0.1 updates=10 output_dir=runs")
    command("eval runs --trust --episodes 3 +env.kwargs.pays=1")
    rows = csv_rows("runs/eval_results_pays_1.csv")
    assert [(row["rank"], row["env.kwargs.pays"]) for row in rows] == [("1", "1"), ("2", "0")]


def test_eval_counts_a_failed_seed_as_the_worst(train, command):
    train(
        f"-m {E}Side init.output_scale=0 init.bias=[30,0],[0,30] updates=1 num_seeds=2 output_dir=runs"
    )
    path = Path("runs/init.bias_30x0/seed_1/summary.json")
    path.write_text(json.dumps(summary(path.parent) | {"status": "failed"}))
    assert "failed" in command("eval runs --trust --episodes 3").output
    best = csv_rows("runs/eval_results.csv")[0]
    assert best["failed"] == "1" and float(best["iqm"]) == pytest.approx(1.65, abs=0.1)


def test_eval_of_identical_episodes_gives_lengths_and_no_interval(train, command):
    train(f"{E}Scripted +env.kwargs.returns=[1] +env.kwargs.lengths=[7] updates=1 output_dir=run")
    output = command("eval run --trust --episodes 9 --against random").output
    result = json.loads(Path("run/eval.json").read_text())
    assert result["interval"] is result["against"]["random"]["lead_interval"] is None
    assert "the same return" in output and " to " not in output
    assert "length" in output and result["mean_length"] == 7


class Large(gym.Env):
    observation_space, action_space = gym.spaces.Box(0, 1, (1000,)), gym.spaces.Discrete(2)
    seen = np.zeros(1000, np.float32)

    def reset(self, **_):
        self.t = 0
        return self.seen, {}

    def step(self, action):
        self.t += 1
        return self.seen, 0.0, self.t == 6000, False, {}


def test_eval_holds_one_long_episode_at_a_time(train):

    (run,) = train(f"{E}Large net=linear episodes_per_update=1 updates=1")
    pgrun.evaluate(run, episodes=1)  # compiling takes memory too
    tracemalloc.start()
    pgrun.evaluate(run, episodes=12)
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak < 8 * 6000 * 1000 * 4


def test_best_is_no_worse_than_the_start_of_a_rough_fine_tuning(train):
    train("env=cartpole cores=1 output_dir=good")
    runs = train(
        "experiment=clipped env=cartpole init.from=good lr=0.03 steps=60000 num_seeds=6 cores=1"
    )
    first, best = (
        [one["mean_return"] for one in pgrun.evaluate(runs, checkpoint=which, episodes=10)]
        for which in ("0", "best")
    )
    assert min(first) > 490 and min(best) > 0.9 * min(first)
