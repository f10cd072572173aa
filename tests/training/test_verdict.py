import re
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import pytest
from gymnasium import spaces
from helpers import summary

from pgrun.training import loop
from pgrun.training.verdict import constant_inputs

LIFT = "env.id=errands:Lift steps=16000 cores=1"


def kinds(run):
    return [warning["kind"] for warning in run.warnings]


def test_a_healthy_run_says_where_it_began_and_has_no_warning(command):
    output = command(f"{LIFT} plot=false output_dir=run").output
    found = summary("run")
    returns = np.loadtxt("run/episodes.csv", delimiter=",", skiprows=1, usecols=2)
    assert found["first_return"] == pytest.approx(returns[:16].mean())  # four batches of four
    assert found["warnings"] == [] and "Warning" not in output
    assert re.search(r"Learning +from -\d\d\.\d+ to -\d+\.\d+ in 200 updates", output)


@pytest.mark.parametrize(
    ("bug", "expected"),
    [
        ("unpaid", {"equal_returns"}),
        ("blind", {"constant_inputs"}),
        ("frozen", {"stale_observation"}),
        ("exit", {"shortening", "one_action"}),
        ("clock", {"one_step_episodes"}),
    ],
)
def test_each_bug_is_named(train, bug, expected):
    (run,) = train(f"{LIFT} +env.kwargs.bug={bug} steps_per_update=120")
    assert expected <= set(kinds(run))


@pytest.mark.parametrize(
    ("line", "expected"),
    [
        (f"{LIFT} lr=1e-8", "no_gain"),
        (f"{LIFT} steps_per_update=2000", "few_updates"),
        ("env=cartpole episodes=800 lr=6e-4 lr_decay=false", "still_improving"),
        (
            "env.id=errands:Dose init.bias=[9] action_scale_lr=null steps=2000 steps_per_update=200 cores=1",
            "action_at_bound",
        ),
    ],
)
def test_each_kind_of_poor_training_is_named(train, line, expected):
    (run,) = train(line)
    assert expected in kinds(run) and "collapse" not in kinds(run)


def test_a_collapse_points_to_the_best_policy(train):
    runs = train("env=cartpole experiment=plain lr=0.05 episodes=1600 num_seeds=12")
    peaks = [
        np.convolve(run.episode_log["episode_return"], np.ones(100) / 100).max() for run in runs
    ]
    fallen = [run for run, peak in zip(runs, peaks, strict=True) if run.final_return < peak / 3]
    assert fallen and all("--checkpoint best" in run.warnings[-1]["text"] for run in fallen)


def test_a_sweep_says_each_warning_once_with_its_count(command):
    line = f"-m {LIFT} +env.kwargs.bug=unpaid,none num_seeds=2 plot=false"
    output = " ".join(command(line).output.split())
    assert output.count("Every episode returns 0") == 1 and "2 of 4 runs, such as" in output


def test_what_is_certain_is_said_before_the_end(command, monkeypatch):
    monkeypatch.setattr(loop, "_FLUSH_SECONDS", 0)
    errors = command(f"{LIFT} +env.kwargs.bug=blind plot=false").errors
    assert errors.count("So far: 1 of the 2 inputs never varied (counting from 0: 1)") == 1


def test_the_first_return_survives_a_resume(command):
    command("env=cartpole episodes=32 plot=false output_dir=run")
    first = summary("run")["first_return"]
    command("resume run episodes=400")
    assert summary("run")["first_return"] == first < summary("run")["final_return"]


def test_the_figure_shows_the_start_and_the_lengths(command, monkeypatch):
    from pgrun.reports import figures

    drawn = []
    monkeypatch.setattr(figures, "rendered", lambda figure, _: drawn.append(figure) or b"png")
    command("env=pendulum updates=4 output_dir=run")
    above, below = drawn[0].axes
    assert Path("run/returns.png").exists() and set(below.lines[0].get_ydata().round(3)) == {200}
    assert above.lines[-1].get_ydata()[0] == summary("run")["first_return"]


def test_a_value_of_a_discrete_part_need_not_occur():
    space = spaces.Tuple([spaces.Discrete(3), spaces.Discrete(2), spaces.Box(0, 1, (2,))])
    env = SimpleNamespace(observation_space=space, image=None)
    (finding,) = constant_inputs(np.array([0, 0, 1, 1, 1, 0, 1], bool), env)
    assert "3, 4, 6)" in finding.text
