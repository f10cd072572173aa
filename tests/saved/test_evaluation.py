"""`pgrun eval` on changed tasks, against rules, and over sweeps."""

import json
import os
import sys
import time
from pathlib import Path

import gymnasium as gym
import numpy as np
import pytest

import pgrun
from pgrun.saved import evaluation
from pgrun.saved.episodes import play_policy
from pgrun.system.processes import Cores

LINE = "experiment=plain env=gym env.id=test_evaluation:Stall updates=1 episodes_per_update=2"


class Stall(gym.Env):
    """Two days. Each pays the action times `price`, plus much luck from NumPy's global generator."""

    action_space = gym.spaces.Discrete(3, start=1)

    def __init__(self, price=1.0, senses=1):
        self.price, self.observation_space = price, gym.spaces.Box(0, 9, (senses,))

    def reset(self, seed=None, options=None):
        self.day = self.sold = 0
        return self.observation_space.low, {"action_mask": [1, 1, 0]}

    def step(self, action):
        assert self.action_space.contains(action)
        self.day, self.sold = self.day + 1, self.sold + action
        info = {"action_mask": [1, 1, 0], "sold": self.sold} | (
            {"is_success": True} if self.sold == 4 else {}
        )
        reward = self.price * action + 100 * np.random.randn()
        return self.observation_space.low + self.day, reward, self.day == 2, False, info


def two(observation):
    np.random.rand()  # which must not change the environment's luck
    return 2


def three(observation):
    return np.int64(3)


def half(observation):
    return 1.5


class Tally(gym.Wrapper):
    steps = 0

    def step(self, action):
        self.steps += 1
        *rest, info = self.env.step(action)
        return *rest, info | {"steps": self.steps}

    def state_dict(self):
        return self.steps

    def load_state_dict(self, steps):
        self.steps = steps


class OtherTally(Tally):
    pass


def test_a_wrappers_state_follows_it_to_another_task(train, capsys):
    line = f"{LINE} env.log_info=[steps] env.wrappers=[test_evaluation.Tally]"
    (run,) = train(line)  # four steps
    for wrappers, steps in (([OtherTally, gym.Wrapper, Tally], 6), ([OtherTally], 2)):
        assert "stateful wrapper" not in capsys.readouterr().err
        assert (
            pgrun.evaluate(run, {"env": {"wrappers": wrappers}}, episodes=1)[0]["info"]["steps"]
            == steps
        )
    assert "stateful wrapper" in capsys.readouterr().err
    assert train(f"{line} init.from={run.directory}")[0].episode_log["info/steps"].tolist() == [
        6,
        8,
    ]


def read(path):
    return json.loads(Path(path).read_text())


@pytest.fixture
def run(train):
    """Its policy all but always chooses 1."""
    return train(
        f"{LINE} init.bias=[30,0,0] env.action_mask=true env.log_info=[sold] output_dir=run"
    )[0]


def test_rules_play_the_same_episodes(run, command):
    output = command(
        "eval run --trust --episodes 60 --against test_evaluation:two --against random"
    ).output
    result = read("run/eval.json")
    rule, chance = result["against"].values()
    assert result["std_return"] == pytest.approx(np.std(result["returns"], ddof=1))
    assert result["std_return"] > 100  # yet the lead is known exactly
    assert [rule["lead"], *rule["lead_interval"]] == pytest.approx([-2, -2, -2])
    assert result["info"] == {"sold": 2, "is_success": 0} and rule["info"] == {
        "sold": 4,
        "is_success": 1,
    }
    assert set(np.round(np.subtract(chance["returns"], result["returns"]))) == {0, 1, 2}
    assert 0.1 < chance["info"]["is_success"] < 0.4 and "-2 to -2" in output


def test_a_changed_task_has_its_own_file(run, command):
    command("eval run --trust --episodes 5")
    plain = Path("run/eval.json").read_bytes()
    output = command("eval run --trust --episodes 5 +env.kwargs.price=4,0.5").output
    assert Path("run/eval.json").read_bytes() == plain and "env.kwargs.price=4" in output
    for price in (4, 0.5):
        changed = read(f"run/eval_price_{price}.json")
        assert changed["changed"] == {"env.kwargs.price": price}
        assert changed["mean_return"] - json.loads(plain)["mean_return"] == pytest.approx(
            2 * price - 2
        )
    command("eval run --trust --episodes 5 env.max_episode_steps=1 --against random")
    assert read("run/eval_max_episode_steps_1.json")["against"]["random"]["info"]["sold"] <= 2


def test_each_setting_has_its_lead_over_a_rule(train, command):
    train(f"-m {LINE} init.bias=[30,0,0],[0,30,0] num_seeds=5 output_dir=sweep")
    output = command("eval sweep --trust --episodes 3 --against test_evaluation:three").output
    leads = [line.split()[-1] for line in output.splitlines() if "test_evaluation:three" in line]
    assert leads == ["-2", "-4"] and max(map(len, output.splitlines())) <= 100


def test_evaluating_from_python(run):
    (result,) = pgrun.evaluate(
        run, {"+env.kwargs.price": np.int64(3)}, against=[lambda _: 1, lambda _: 2], episodes=2
    )
    assert [rule["lead"] for rule in result["against"].values()] == pytest.approx([0, -6])
    with pytest.raises(pgrun.UsageError, match="trust"):
        pgrun.evaluate("run")


@pytest.mark.parametrize(
    ("more", "expected"),
    [
        ("gamma=0.5", "only the environment's settings"),
        ("env.wrapers=[]", "Did you mean env.wrappers"),
        ("+env.kwargs.senses=2", "fit"),
        ("--against best", "Name random, or a function"),
        ("--against test_evaluation:absent", "Cannot import"),
        ("--against test_evaluation:three", "which the mask forbids"),
        ("--against test_evaluation:half", "chose 1.5, which is not in Discrete"),
    ],
)
def test_mistakes_get_one_line(run, refusal, more, expected):
    assert expected in refusal(f"eval run --trust --episodes 2 {more}")


@pytest.fixture
def set_cores(monkeypatch):
    method = "fork" if sys.platform == "linux" else None
    return lambda count: monkeypatch.setattr(
        evaluation, "usable_cores", lambda wanted=None: Cores(wanted or count, method)
    )


def test_a_sweep_is_evaluated_alike_on_any_number_of_cores(train, set_cores):
    runs, results = train(f"-m {LINE} lr=0.1,0.2 num_seeds=2 cores=3"), []
    for count in (1, 3):
        set_cores(count)
        rng = np.random.default_rng(0)  # a rule with state of its own
        results.append(
            pgrun.evaluate(runs, against=lambda _, rng=rng: rng.integers(1, 3), episodes=5)
        )
    assert results[0] == results[1] and len({str(one["returns"]) for one in results[0]}) > 1


def test_runs_that_trained_on_one_core_are_evaluated_in_one_process(train, set_cores, monkeypatch):
    runs = train(f"{LINE} num_seeds=2 cores=1")
    set_cores(2)
    monkeypatch.setattr(Stall, "step", lambda *_: (np.zeros(1, "f"), os.getpid(), True, False, {}))
    assert {one["mean_return"] for one in pgrun.evaluate(runs, episodes=2)} == {os.getpid()}


def test_each_result_is_saved_without_waiting_for_the_rest(train, set_cores, monkeypatch):
    first, second = runs = train(f"{LINE} num_seeds=2 cores=2")
    set_cores(2)
    was_saved = Path("was_saved")

    def play_in_turn(saved, *arguments):
        deadline = time.monotonic() + 20
        while saved.path == second.directory and time.monotonic() < deadline:
            if (first.directory / "eval.json").exists():
                was_saved.touch()
                break
            time.sleep(0.01)
        return play_policy(saved, *arguments)

    monkeypatch.setattr("pgrun.saved.evaluation.play_policy", play_in_turn)
    pgrun.evaluate(runs, episodes=2)
    assert was_saved.exists()


def test_compiled_dynamics_play_only_when_asked_for(train, refusal):
    (run,) = train("episodes=400")
    (plain,), (compiled,) = (
        pgrun.evaluate(run, changes, episodes=200) for changes in ({}, {"env.compiled": True})
    )
    assert plain["changed"] == {} and compiled["changed"] == {"env.compiled": True}
    assert plain["returns"] != compiled["returns"]
    assert compiled["mean_return"] == pytest.approx(plain["mean_return"], rel=0.15)
    assert len([*run.directory.glob("eval*.json")]) == 2
    assert "Remove env.compiled" in refusal(
        "eval --against random", run.directory, "env.compiled=true"
    )


def test_a_metric_with_a_like_name_is_no_success_rate(train):
    (run,) = train(
        "experiment=plain env.max_episode_steps=3 env.log_info=[is_successful] updates=1"
    )
    assert pgrun.evaluate(run, episodes=2)[0]["info"] == {}
