"""`pgrun tune`, on tasks whose best settings are known."""

import json
import re
import shutil
from pathlib import Path

import pytest
from gymnasium import spaces
from helpers import assert_same_run

from pgrun.envs import Dynamics, register
from pgrun.store.directory import find_runs

T, WAITED = range(2)


def reset(state, rng, task):
    pass


def step(state, action, rng, task):
    """Action 1 pays 1 at once. Action 0 pays `later`, but only after a long wait."""
    state[T] += 1
    if state[T] == 1:
        state[WAITED] = action[0] == 0
        return 1 - state[WAITED], state[WAITED] == 0
    return task.later * (state[T] == 40), state[T] == 40


def observe(state, observation, task):
    observation[0] = state[T]


register(
    "Patience-v0",
    Dynamics(reset, step, observe, state_size=2, parameters={"later": 1.3}),
    spaces.Box(0, 40),
    spaces.Discrete(2),
    max_episode_steps=40,
)
TASK = "env.id=test_tune:Patience-v0 plot=false cores=1 net=linear critic.hidden=[4]"
# Waiting is worth 1.3 γ³⁹, which is below 1 at the general recipe's 0.99.
FEW = f"tune {TASK} experiment=general steps=16000 lr=0.03 steps_per_update=200 entropy_bonus=0"


def trained(folder):
    return find_runs(Path(folder).absolute())


def test_it_finds_the_discount_that_the_task_needs_and_leaves_a_recipe(command):
    printed = command(f"{FEW} output_dir=out").output
    assert "at most 30 times as much: 480,000 steps" in " ".join(printed.split())
    best, untuned = trained("out/best"), trained("out/untuned")
    assert {run.settings.gamma for run in best} <= {0.997, 0.9999} and len(best) == 5
    assert {run.settings.gamma for run in untuned} == {0.99} and "Gain         Clear" in printed

    raced = trained("out/.race")
    assert len(trained("out")) == 10, "a report must not pool the race's seeds with these"
    assert not {run.settings.seed for run in raced} & {run.settings.seed for run in best}
    assert sum(run.settings.steps for run in (*raced, *best, *untuned)) <= 480_000
    assert {run.settings.lr for run in raced} == {0.03}, "a typed setting stays"

    command(re.search(r"To rerun +pgrun (.*)", printed)[1], "output_dir=again")
    for run in best:
        assert_same_run(run.path, Path("again", run.path.name))


def test_a_changed_task_chooses_otherwise(command):
    printed = command(
        f"{FEW} gamma=0.9999,0.5 --limit 20 output_dir=out", "--on", "+env.kwargs.later=0"
    )
    assert {run.settings.gamma for run in trained("out/.race")} == {0.5, 0.9999}, "a typed list"
    assert {run.settings.gamma for run in trained("out/best")} == {0.5}
    assert {run.settings.env.kwargs.get("later") for run in trained("out")} == {None}
    assert "new episodes" in printed.output


def test_it_races_the_rules_in_rounds_and_resumes_to_the_same_end(command):
    command(f"tune {TASK} steps=1600 --limit 20 output_dir=whole")
    rounds = [trained(f"whole/.race/round_{index}") for index in (1, 2, 3)]
    assert [len({run.record.job for run in runs}) for runs in rounds] == [24, 8, 2]
    assert {run.settings.update for run in rounds[1]} == {"batch", "natural", "clipped"}
    assert sum(run.settings.steps for runs in rounds for run in runs) <= 10 * 1600

    # As a kill in the second round would leave it.
    shutil.copytree("whole", "part", ignore=shutil.ignore_patterns("best*", "untuned", "round_3"))
    for name in ("summary.json", "checkpoint.safetensors"):
        (trained("part/.race/round_2")[3].path / name).unlink()
    assert "--trust" in command("resume part", status=2).errors
    command("resume part --trust checkpoint_seconds=9")
    assert trained("part")[0].settings.checkpoint_seconds == 9
    assert not trained("part")[0].settings.differences(trained("whole")[0].settings)
    assert_same_run("part/best/seed_4", "whole/best/seed_4")


def test_a_typed_setting_leaves_out_the_rules_that_ignore_it(command):
    command(f"tune {TASK} steps=400 natural.max_kl=0.02 gamma=0.9 --limit 20 output_dir=out")
    assert {run.settings.update for run in trained("out/.race")} == {"natural"}


def test_a_winner_that_clearly_loses_on_new_seeds_is_not_recommended(command, monkeypatch):
    monkeypatch.setattr("pgrun.runner.tune._Race.round", lambda _, __, ___, field: field[::-1])
    assert "clearly better" in command(f"{FEW} gamma=0.9999,0.5 output_dir=out").output
    assert "gamma: 0.9999" in Path("out/best.yaml").read_text()


def test_with_nothing_to_choose_it_claims_no_gain(command):
    assert "Gain         None" in command(f"{FEW} gamma=0.9 steps=400 output_dir=out").output
    assert json.loads(Path("out/best/seed_0/summary.json").read_text())["status"] == "finished"


@pytest.mark.parametrize(
    ("more", "words"),
    [
        ("--limit 12", "--limit 20 or more"),
        ("steps=100,200", "Give steps one value"),
        ("updates=5", "steps or episodes"),
        ("lr=interval(0.1,1)", "List its values"),
        ("--on gamma=0.5", "only the environment's settings"),
        ("--on +env.kwargs.latter=2", "Did you mean later?"),
        ("lrr=0.1", "no setting lrr"),
    ],
)
def test_a_mistake_is_refused_before_any_training(refusal, more, words):
    assert words in refusal(f"tune {TASK} {more} output_dir=out") and not Path("out").exists()
