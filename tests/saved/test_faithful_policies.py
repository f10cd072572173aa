"""A saved policy acts as it did in training, and its evaluation counts what the task pays."""

import json
import sys
from pathlib import Path

import gymnasium as gym
import numpy as np
import pytest
from everyday import Base
from gymnasium import spaces

import pgrun

HERE = "test_faithful_policies"
E = f"experiment=plain cores=1 env=gym env.id={HERE}:"


def evaluated(command, line):
    for path in Path("run").glob("eval*.json"):
        path.unlink()
    command(f"eval run --trust {line}")
    return json.loads(next(Path("run").glob("eval*.json")).read_text())


class Amount(Base):
    """It pays the action, and shows a level that may step up after some episodes."""

    observation_space = spaces.Box(-np.inf, np.inf, (1,))

    def __init__(self, most=10.0, level=20.0, step=0.0):
        super().__init__(length=1)
        self.action_space, self.level, self.rise = spaces.Box(0, most, (1,)), level, step

    def seen(self):
        return np.float32([self.level + self.rise * (self.resets > 400)])

    def reward(self, action):
        return float(action[0])


STILL = f"{E}Amount lr=1e-12 init.std=1e-4 normalize_observations=true"


@pytest.mark.parametrize("level", [0, 20, 20_000])
def test_a_small_change_in_a_constant_input_is_a_small_change_to_the_policy(train, level):
    line, step = f"{STILL} +env.kwargs.level={level}", max(level, 1) / 2000
    (run,) = train(f"{line} +env.kwargs.step={step} episodes=440")
    assert np.ptp(run.episode_log["episode_return"][8:]) < 0.02
    (first,) = train(f"{line} episodes=400")
    (tuned,) = train(
        f"{E}Amount lr=1e-12 +env.kwargs.level={level + step} init.from={first.directory} episodes=40"
    )
    assert tuned.final_return == pytest.approx(first.final_return, abs=0.02)


def test_an_input_that_was_constant_only_at_first_is_standardised_in_the_end(train):
    (run,) = train(f"{STILL} +env.kwargs.level=0 +env.kwargs.step=0.01 episodes=4000")
    assert float(pgrun.load(run).scale[0]) == pytest.approx(1 / 0.003, rel=1e-3)


def test_a_typed_std_starts_exploration_again(train):
    train(f"{STILL} updates=1 output_dir=run")
    kept, reset = (
        train(f"{E}Amount init.from=run lr=1e-12 episodes=200 {more}")[0]
        for more in ("", "init.std=0.1")
    )
    assert kept.episode_log["episode_return"].std() < 0.01
    assert reset.episode_log["episode_return"].std() == pytest.approx(0.5, rel=0.2)


def test_a_policy_keeps_its_mapping_within_new_bounds(train, command):
    train(f"{STILL} init.output_scale=0 init.bias=[0.4] updates=1 output_dir=run")
    for most, expected in ((20, 7), (6, 6)):
        result = evaluated(command, f"--greedy --episodes 1 +env.kwargs.most={most}")
        assert result["mean_return"] == pytest.approx(expected)
    (tuned,) = train(f"{E}Amount +env.kwargs.most=20 init.from=run lr=1e-12 updates=1")
    command("resume --trust", tuned.directory, "updates=2")
    assert pgrun.report(tuned).rows[0]["iqm"] == pytest.approx(7, abs=0.01)
    assert pgrun.load(tuned).act([20.0], greedy=True) == pytest.approx([7])


class Generous(gym.Wrapper):
    def step(self, action):
        seen, reward, *rest = self.env.step(action)
        return seen, reward + 30, *rest


def test_the_return_is_that_beneath_every_wrapper(train):
    line = f"lr=1e-9 episodes=16 env.wrappers=[{HERE}.Generous"
    log = train(f"{line}]")[0].episode_log
    assert (log["episode_return"] == log["episode_length"]).all()
    log = train(f"{line},gymnasium.wrappers.RecordEpisodeStatistics]")[0].episode_log
    assert (log["episode_return"] == 31 * log["episode_length"]).all()


class Lives(gym.Wrapper):
    """Ends an episode after every 3 steps of the game, whose own attributes it reads."""

    is_over = True

    def reset(self, **options):
        return self.env.reset(**options) if self.is_over else (self.unwrapped.seen(), {})

    def step(self, action):
        seen, reward, self.is_over, _, info = self.env.step(1)
        return seen, reward, self.unwrapped.t % 3 == 0, False, info


def test_each_life_scores_its_own_points(train):
    wrappers = f"env.wrappers=[gymnasium.wrappers.RecordEpisodeStatistics,{HERE}.Lives]"
    (run,) = train(f"{E}Base +env.kwargs.length=9 {wrappers} episodes=8")
    assert set(run.episode_log["episode_return"]) == {3}


class Second(Base):
    """Act on the second step only. Success shows on that step alone."""

    def reward(self, action):
        return float(action == (self.t == 1))

    def extras(self):
        return {"is_success": self.t == 2}


class Counting:
    t = 0

    def reset(self):
        self.t = 0

    def __call__(self, observation):
        self.t += 1
        return int(self.t == 2)


counting = Counting()


@pytest.mark.parametrize("rule", ["counting", "Counting"])
def test_a_rule_is_made_and_reset(train, command, rule):
    train(f"{E}Second updates=1 output_dir=run")
    (theirs,) = evaluated(command, f"--episodes 4 --against {HERE}:{rule}")["against"].values()
    assert theirs["returns"] == [3] * 4


def test_success_on_any_step_counts(train, command):
    (run,) = train(f"{E}Second updates=1 output_dir=run")
    result = evaluated(command, "--episodes 2 --against random")
    assert set(run.episode_log["info/is_success"]) == {1}
    assert result["info"] == result["against"]["random"]["info"] == {"is_success": 1}


class Ageing(gym.Wrapper):
    """Shows and logs the episodes that it has seen."""

    age = 0

    def reset(self, **options):
        self.age += 1
        return np.float32([self.age / 100]), self.env.reset(**options)[1]

    def step(self, action):
        *rest, info = self.env.step(action)
        return *rest, info | {"age": self.age}

    def state_dict(self):
        return self.age

    def load_state_dict(self, age):
        self.age = age


def test_each_kept_policy_has_its_own_wrappers_state(train, command):
    train(f"{E}Base env.wrappers=[{HERE}.Ageing] env.log_info=[age] episodes=80 output_dir=run")
    for which in (0, 16, "best", "last"):
        result = evaluated(command, f"--episodes 1 --checkpoint {which}")
        assert result["info"]["age"] == result["trained_episodes"] + 1
    seen, _ = pgrun.load("run", 16, trust=True).make_env().reset()
    assert seen == pytest.approx([0.17])
    with pytest.raises(pgrun.UsageError, match="trust"):
        pgrun.load("run").make_env()


class Curriculum(Base):
    def __init__(self, name=""):
        super().__init__(length=1)

    def reward(self, action):
        return float(self.resets)

    def state_dict(self):
        return self.resets

    def load_state_dict(self, resets):
        self.resets = resets


def test_a_curriculum_is_evaluated_where_training_left_it(train, command):
    (run,) = train(f"{E}Curriculum episodes=16 eval_every=16 eval_episodes=1 output_dir=run")
    assert run.update_log["eval/return"][-1] == 17
    assert evaluated(command, "--episodes 2")["returns"] == [17, 18]
    assert evaluated(command, "--episodes 2 +env.kwargs.name=other")["returns"] == [1, 2]


class NextRow(Base):
    def seen(self):
        return np.float32([self.resets % 7])


@pytest.mark.parametrize(
    ("env", "starts_over"), [("NextRow", True), ("Base", False), ("Curriculum", False)]
)
def test_eval_says_when_episodes_start_over(train, command, env, starts_over):
    train(f"{E}{env} updates=1 output_dir=run")
    errors = command("eval run --trust --episodes 2").errors
    assert ("start over" in errors and "held-out" in errors) == starts_over


def test_a_group_must_share_its_start(train):
    line = "shared_start=true group_size=4 updates=1"
    assert "different observations" in train(f"{E}NextRow {line}")[0].error
    assert train(f"{E}Base {line}")[0].status == "finished"


PLAYED = []


class Shared(Base):
    count = 0

    def reward(self, action):
        Shared.count += 1
        PLAYED.append(action)
        return float(self.count + len(PLAYED))


def test_seeds_in_one_process_do_not_share_a_classs_state(command, monkeypatch):
    monkeypatch.setattr(Shared, "count", 0)
    PLAYED.clear()
    output = command(
        f"{E}Shared updates=2 eval_every=8 num_seeds=3 plot=false output_dir=run"
    ).output
    scores = {json.loads(path.read_text())["final_return"] for path in Path().rglob("summary.json")}
    assert scores == {np.mean([2 * (9 * n + 6) for n in range(12, 16)])}
    assert "share one process" in output


class Valid(Base):
    def extras(self):
        return {"valid": [0, 1]}

    def legal(self):
        return [1, 0]


@pytest.mark.parametrize(("name", "expected"), [("valid", 3), ("legal", 0)])
def test_a_mask_may_have_any_name_and_acting_needs_it(train, name, expected):
    (run,) = train(f"{E}Valid env.action_mask={name} updates=1")
    assert set(run.episode_log["episode_return"]) == {expected}
    with pytest.raises(pgrun.UsageError, match="trained with an action mask"):
        pgrun.load(run).act([1.0])


def test_an_update_far_past_max_kl_is_taken_back(train):
    line = f"{E}Amount update=clipped clipped.max_kl=0.05 init.std=0.01 lr=0.03 updates=5"
    kl = train(line)[0].update_log["train/kl"]
    assert 0.01 < kl.max() <= 0.2


@pytest.mark.parametrize("is_installed", [False, True])
def test_a_file_for_the_old_gym_is_told_what_to_change(refusal, monkeypatch, is_installed):
    Path("ancient.py").write_text("import gym\nclass Thing(gym.Env): pass")
    old = type(sys)("gym")
    old.Env = type("Env", (), {"__module__": "gym.core"})
    monkeypatch.setitem(sys.modules, "gym", old if is_installed else None)
    assert "import gymnasium as gym" in refusal("env.id=ancient:Thing")
    sys.modules.pop("ancient", None)


class Centring(gym.ObservationWrapper):
    """Subtracts a running mean, and has no state_dict."""

    count, total = 0, 0.0

    def observation(self, seen):
        self.count, self.total = self.count + 1, self.total + seen
        return np.float32(seen - self.total / self.count)


def test_eval_says_that_an_unsaved_normaliser_starts_empty(train, command):
    line = "env=cartpole experiment=plain cores=1 env.wrappers=[test_faithful_policies.Centring]"
    train(f"{line} updates=1 output_dir=run")
    errors = command("eval run --trust --episodes 2").errors
    assert "Centring" in errors and "empty statistics" in errors
