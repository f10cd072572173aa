"""`init.from`: a new run that starts from a saved policy."""

import shutil
from pathlib import Path

import numpy as np
import pytest
from helpers import assert_same_run, summary

from pgrun.store.checkpoint import read_checkpoint

SOURCE = "env=cartpole updates=10 net.hidden=[12] critic.hidden=[9]"
STILL = "experiment=natural env=cartpole_200 update=batch lr=1e-20 critic.lr=1e-20 updates=1 episodes_per_update=2"


def tensors(folder):
    return read_checkpoint(Path(folder)).tensors


def first_policy(folder):
    return read_checkpoint(Path(folder)).kept["0"].tensors


def test_it_takes_the_policy_normaliser_and_critic_under_another_recipe(train):
    train(f"{SOURCE} output_dir=old")
    (run,) = train(f"{STILL} init.from=old seed=5 output_dir=new")
    old, new = tensors("old"), tensors("new")
    for name, value in first_policy("new").items():
        np.testing.assert_equal(value, old[f"policy/{name}"])
    critic = "estimator/baseline/network/parameters"
    np.testing.assert_allclose(new[critic], old[critic], atol=1e-15)
    assert new["optimiser/beta_powers"][0] == 0.9 and run.episodes == 2
    assert run.config["net"]["hidden"] == [12] and run.config["gamma"] == 0.995
    record = summary("new")["started_from"]
    assert (record["directory"], record["episodes"]) == (str(Path("old").absolute()), 80)


def test_each_seed_starts_from_its_own_at_the_chosen_checkpoint(train, refusal):
    train(f"{SOURCE} num_seeds=2 output_dir=a_1,b_2")
    train(f"{STILL} init.from=a_1,b_2 init.checkpoint=40 num_seeds=2 cores=1 output_dir=new")
    for seed in ("seed_0", "seed_1"):
        np.testing.assert_equal(
            first_policy(f"new/{seed}"),
            read_checkpoint(Path("a_1,b_2", seed)).kept["40"].tensors,
        )
    assert "no checkpoint for seed 2" in refusal(f"{STILL} init.from=a_1,b_2 num_seeds=3")


def test_it_resumes_without_its_source(train, command):
    train(f"{SOURCE} output_dir=old")
    line = "experiment=plain init.from=old baseline=value"
    train(f"{line} updates=4 output_dir=whole")
    train(f"{line} updates=2 output_dir=half")
    shutil.rmtree("old")
    command("resume half updates=4")
    assert_same_run("whole", "half", budget_differs=True)
    assert summary("half")["started_from"] == summary("whole")["started_from"]


def test_a_critic_of_another_shape_starts_afresh(train, capsys):
    train(f"{SOURCE} output_dir=old")
    (run,) = train(f"{STILL} init.from=old critic.bootstrap=true")
    assert run.status == "finished" and "critic is initialised anew" in capsys.readouterr().err


def test_a_saved_run_cannot_make_it_import_code(train, refusal):
    train("experiment=plain updates=1 net._target_=toys.NoisyNet output_dir=old")
    assert "set net._target_" in refusal("init.from=old")
    train("experiment=plain updates=1 net._target_=toys.NoisyNet init.from=old output_dir=new")
    np.testing.assert_equal(
        first_policy("new")["network/parameters"], tensors("old")["policy/network/parameters"]
    )


@pytest.mark.parametrize(
    ("more", "expected"),
    [
        ("env=acrobot", "observations"),
        ("env=gym env.id=toys:Spy-v0", "do not fit"),
        ("net=large", "has net.activation=relu"),
        ("-m net.hidden=[12],[13]", "has net.hidden=[12]"),
        ("normalize_observations=false", "has normalize_observations=true"),
        ("init.checkpoint=7", "There is no checkpoint 7"),
        ("init.from=absent", "holds no pgrun run"),
        ("init.from=null init.checkpoint=best", "Add init.from=DIR"),
    ],
)
def test_what_does_not_fit_gets_one_line(train, refusal, more, expected):
    train(f"{SOURCE} output_dir=old")
    assert expected in refusal(f"init.from=old {more} output_dir=new") and not Path("new").exists()
