"""`pgrun.train` with a mapping, `sweep=` and `quiet=`, and the results that it gives."""

import re
from pathlib import Path

import gymnasium as gym
import numpy as np
import pytest
from helpers import assert_same_run, csv_rows

import pgrun

SHORT = {"updates": 1, "episodes_per_update": 2, "plot": False, "cores": 1}


class Echo(gym.Env):
    observation_space, action_space = gym.spaces.Box(0, 1), gym.spaces.Discrete(2)
    received = None

    def __init__(self, fails=False, **kwargs):
        Echo.received, self.fails = kwargs, fails

    def reset(self, seed=None, options=None):
        return np.zeros(1, np.float32), {}

    def step(self, action):
        print("stepped")
        if self.fails:
            raise RuntimeError("out of stock")
        return np.zeros(1, np.float32), float(action), True, False, {"sold": 2.5}


def test_a_mapping_trains_the_same_run_as_the_list():
    typed = ["experiment=plain", "net=small", "gamma=0.9", "init.bias=[1,0]", "episodes=16"]
    (listed,) = pgrun.train([*typed, "plot=false"])
    (mapped,) = pgrun.train(
        {"experiment": "plain", "net": "small", "gamma": np.float64(0.9), "plot": np.False_}
        | {"init": {"bias": (1, 0)}, "episodes": np.int64(16), "output_dir": Path("a=${b}, c")}
    )
    assert mapped.config == listed.config and mapped.directory.name == "a=${b}, c"
    assert_same_run(listed.directory, mapped.directory)


TEXTS = [
    "a,b",
    'it\'s "so"',
    " x = y ",
    "${seed}",
    "\\${a",
    "C:\\",
    "",
    "null",
    "1e3",
    "价\n",
    "???",
]


@pytest.mark.parametrize("sweep", [None, {"lr": [0.1, 0.2]}])
def test_values_reach_the_environment_as_they_were_given(sweep):
    same = {f"text{index}": text for index, text in enumerate(TEXTS)}
    same |= {"none": None, "far": -np.inf, "table": {1: TEXTS, "a b": {"c": 1e-30}}, "empty": {}}
    given = {"grid": np.eye(2, dtype=int), "days": range(2), "file": Path("a/b c")}
    pgrun.train(SHORT | {"env": {"kwargs": same | given}}, env=Echo, sweep=sweep)
    assert Echo.received == same | {"grid": [[1, 0], [0, 1]], "days": [0, 1], "file": "a/b c"}


def test_a_sweep_takes_any_iterable_and_results_name_their_values():
    sweep = {
        "baseline": iter(["none", "mean"]),
        "net": {"hidden": [(4,), [4, 4]]},
        "env.kwargs.note": [None, "${x}, y"],
        "lr": np.array([0.5]),
    }
    runs = pgrun.train(SHORT | {"lr": 0.1}, sweep=sweep, env=Echo)
    assert len({repr(run.swept) for run in runs}) == 8
    assert runs[0].directory.parent.name == "baseline_none,net.hidden_4,env.kwargs.note_null"
    for run in runs:
        assert run.config["lr"] == 0.5 and run.swept == {
            "baseline": run.config["baseline"]["name"],
            "net.hidden": run.config["net"]["hidden"],
            "env.kwargs.note": run.config["env"]["kwargs"]["note"],
            "lr": 0.5,
        }


def test_the_list_form_combines_with_the_keywords():
    typed = ["-m", "gamma=0.5,0.9", "lr=1", "updates=1", "plot=false", "cores=1"]
    runs = pgrun.train(typed, sweep={"lr": (0.1, 0.2)}, env="Acrobot-v1")
    assert [(run.swept["gamma"], run.config["lr"]) for run in runs] == [
        (0.5, 0.1), (0.5, 0.2), (0.9, 0.1), (0.9, 0.2),
    ]  # fmt: skip
    assert runs[0].config["env"]["id"] == "Acrobot-v1"


def test_wrappers_may_be_classes():
    stack = {"_target_": gym.wrappers.FrameStackObservation, "stack_size": 3}
    (run,) = pgrun.train(
        SHORT | {"env.wrappers": [stack, gym.wrappers.FlattenObservation]}, env=Echo
    )
    assert pgrun.load(run.directory).observation_shape == (3,)


@pytest.mark.parametrize(
    ("settings", "keywords", "message"),
    [
        ({"gama": 0.9}, {}, "Did you mean gamma?"),
        ({"--help": 1}, {}, "There is no setting --help"),
        ({"lr": [0.1, 0.2]}, {}, 'pass sweep={"lr": [0.1, 0.2]}.'),
        ({"net": "huge"}, {}, "add config_dir."),
        ({"baseline": None}, {}, "There is no baseline=null."),
        ({"net": [8, 8]}, {}, "There is no net=[8,8]."),
        ({}, {"sweep": {"baseline": ["mean", None]}}, "There is no baseline=null."),
        ({"env": "gym"}, {}, 'as in env="Taxi-v4".'),
        ({"env.kwargs.size": 3}, {"env": "CartPole-v1"}, '{"env.kwargs.NAME": value}'),
        ({"env.kwargs.rng": object()}, {}, "functools.partial"),
        ({"net._target_": lambda: 0}, {}, "Move it to a module."),
        ({}, {"env": "Nowhere-v0"}, 'use env="module:Nowhere-v0"'),
        ({}, {"env": Echo()}, "Pass the class, as env=Echo"),
        ({}, {"sweep": {"baseline": "mean"}}, "several values for baseline"),
        ({}, {"sweep": {"lr": []}}, "values for lr"),
        ({}, {"sweep": ["lr"]}, "sweep takes a mapping"),
        ("gamma=0.9", {}, "takes a mapping"),
    ],
)
def test_a_mistake_gets_one_line_in_pythons_terms(settings, keywords, message):
    with pytest.raises(pgrun.UsageError, match=re.escape(message)) as refused:
        pgrun.train(settings, **keywords)
    assert "\n" not in str(refused.value) and not list(Path().rglob("config.yaml"))


def test_quiet_shows_only_the_users_prints_and_failures(capsys):
    pgrun.train(SHORT, sweep={"lr": [0.1, 0.2]}, env=Echo, quiet=True)
    assert capsys.readouterr() == ("stepped\n" * 4, "")
    (run,) = pgrun.train(SHORT | {"env.kwargs.fails": True}, env=Echo, quiet=True)
    assert "FAILED" in capsys.readouterr().err and "out of stock" in run.error
    assert not any(map(len, run.episode_log.values()))
    pgrun.train(SHORT, env=Echo)
    assert "Directory" in capsys.readouterr().out


def test_logs_are_arrays_by_column():
    (run,) = pgrun.train(SHORT | {"updates": 3, "env.log_info": ["sold"]}, env=Echo)
    for log, name in ((run.episode_log, "episodes.csv"), (run.update_log, "updates.csv")):
        rows = csv_rows(run.directory / name)
        assert list(log) == list(rows[0]) and log["episode"].dtype == log["steps"].dtype == np.int64
        for key, column in log.items():
            np.testing.assert_array_equal(column, [float(row[key] or "nan") for row in rows])
    assert run.episode_log["info/sold"].tolist() == [2.5] * 6
