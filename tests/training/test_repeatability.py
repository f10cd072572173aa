"""A run is the same to the bit: alone or in a population, on one core or several."""

import pytest
from helpers import BASELINES, assert_same_run, shell

EXTRAS = "normalize_advantages=true normalize_observations=true clip_grad_norm=0.5 lr_decay=true eval_every=50"


def assert_members_match(train, fixed, swept, picks=(0, -1)):
    sweep = train(f"-m {fixed} {swept} cores=1")
    keys = [argument.partition("=")[0] for argument in swept.split() if "num_seeds" not in argument]
    for member in (sweep[pick] for pick in picks):
        values = {
            key: member.config["critic"][key[7:]] if "." in key else member.config[key]
            for key in keys
        }
        (alone,) = train(
            f"{fixed} seed={member.seed} " + " ".join(f"{k}={v}" for k, v in values.items())
        )
        assert member.status == "finished"
        assert_same_run(member.directory, alone.directory)
    return sweep


def test_two_processes_agree():
    for line in ("seed=3 output_dir=alone", "num_seeds=7 output_dir=among"):
        assert shell(f"experiment=textbook episodes=150 plot=false {line}").returncode == 0
    assert_same_run("alone", "among/seed_3")


@pytest.mark.parametrize("baseline", BASELINES)
def test_every_baseline_where_runs_stop_at_different_times(train, baseline):
    fixed = f"experiment=plain baseline={baseline} returns=discounted_to_go stop_at=60 episodes=400"
    sweep = assert_members_match(
        train, fixed, "gamma=0.9,1 lr=0.003,0.02 episodes_per_update=3,5 num_seeds=3", (0, 10, -1)
    )
    assert len({run.episodes for run in sweep}) > 5


@pytest.mark.parametrize(
    ("fixed", "swept"),
    [
        (
            f"env=pendulum episodes=100 episodes_per_update=3 critic.bootstrap=true {EXTRAS}",
            "critic.gae_lambda=0.9,1 entropy_bonus=0.1,0",
        ),
        (
            f"env=acrobot baseline=value steps=2e4 net.hidden=[33,7] {EXTRAS}",
            "steps_per_update=600,5000 critic.gae_lambda=1,0.5",
        ),
        ("experiment=textbook update=per_step episodes=6", "lr=0.001,0.01"),
        ("experiment=textbook update=per_step episodes=6 baseline=value", "critic.lr=0.001,0.01"),
        ("experiment=natural env=pendulum steps_per_update=600 steps=3000", "gamma=0.9,1"),
        (
            "experiment=clipped steps_per_update=100 updates=4 entropy_bonus=0.01 clipped.max_kl=0.01 critic.minibatches=128 critic.gradient_steps=130",
            "lr=0.001,0.01",
        ),
        ("experiment=plain shared_start=true group_size=2 baseline=mean", "episodes=24,40"),
        ("experiment=plain net.compiled=false baseline=value updates=3", "lr=0.001,0.01"),
        ("experiment=plain returns=total shared_start=true baseline=value", "episodes=40,90"),
        ("env=gym env.id=toys:Spy-v0 +env.kwargs.does=nested updates=5", "lr=0.001,0.01"),
    ],
)
def test_extras_and_other_rules(train, fixed, swept):
    assert_members_match(train, fixed, f"{swept} num_seeds=3")


@pytest.mark.parametrize(
    "line",
    [
        "experiment=plain episodes_per_update=300 updates=4 baseline=value",
        "experiment=natural steps_per_update=3000 updates=2",
        "experiment=clipped steps_per_update=600 updates=3 critic.minibatches=4",
        "env=lunarlander steps_per_update=600 updates=3",
        "env=gym env.id=catch:Catch-v0 env.compiled=false net._target_=conv_net.ConvNet episodes_per_update=30 updates=3",
    ],
)
def test_cores_make_no_difference(train, line):
    if "lunarlander" in line:
        pytest.importorskip("Box2D")
    assert_same_run(*(train(f"{line} cores={cores}")[0].directory for cores in (1, 3)))
