import json
import shlex
import string
from pathlib import Path

import pytest
import torch
from helpers import ROOT

import pgrun
from pgrun.store.tables import read_table


def test_catch_is_compiled_and_learned(train, capsys):
    (run,) = train("env=gym env.id=catch:Catch-v0 steps=30000")
    assert "compiled=true" in capsys.readouterr().out and run.final_return > 0.9


def test_a_convolutional_network_learns_catch(train):
    (run,) = train(
        "env=gym env.id=catch:Catch-v0 net._target_=conv_net.ConvNet +net.channels=8 steps=25000"
    )
    assert run.final_return > 0.8
    assert pgrun.load(run.directory, trust=True).network[1].features.out_channels == 8


def test_rock_paper_scissors_ends_up_random(train):
    (run,) = train(
        "env=gym env.id=rock_paper_scissors:RockPaperScissors-v0 steps=40000 net=linear lr=0.05 init.bias=[2,0,0]"
    )
    policy = pgrun.load(run.directory, trust=True)
    torch.manual_seed(0)
    moves = policy(torch.ones(20_000, 1))[:, 0].long()
    assert (moves.bincount() / len(moves)).tolist() == pytest.approx([1 / 3] * 3, abs=0.03)


def test_a_users_baseline_and_loss_sweep_and_log(train):
    runs = train(
        "-m experiment=plain episodes=40 baseline._target_=ideas.TimeBaseline +baseline.lr=0.001,3 loss._target_=ideas.LogitPenalty num_seeds=2"
    )
    logs = [read_table(run.directory / "updates.csv") for run in runs]
    assert logs[2]["train/baseline_fit"][-1] > logs[0]["train/baseline_fit"][-1] + 0.2
    assert all(
        (log["train/extra_loss"] > 0).all() and (log["train/baseline_error"] > 0).all()
        for log in logs
    )


def test_the_inventory_example_goes_the_whole_way(command):
    """With one seed, and fewer episodes."""
    script, names = (ROOT / "examples/inventory.sh").read_text().replace("seeds=10", "seeds=1"), {}
    for words in (shlex.split(line, comments=True) for line in script.splitlines()):
        if len(words) == 1:
            names.update([words[0].split("=", 1)])
        elif words[:1] == ["pgrun"]:
            words = [part for word in words[1:] for part in _expanded(word, names)]
            words = [word.removesuffix("/seed_0") for word in words]
            more = (
                ["--episodes", "15"]
                if words[0] == "eval"
                else ["plot=false"] * words[-1].startswith("output_dir")
            )
            command("", *words, *more)

    def lead(path):
        return json.loads(Path("outputs/shop", path).read_text())["against"]["inventory:reorder"][
            "lead"
        ]

    assert lead("first/eval.json") < 0 < lead("busy/eval.json")
    assert lead("tuned/gamma_0.99,lr_0.01/seed_0/eval_demand_9.json") < lead("busy/eval.json")
    policy, anything = (
        torch.export.load("outputs/shop/policy.pt2").module(),
        torch.ones(2, 7, dtype=bool),
    )
    empty, full = policy(torch.tensor([[0.0, 30], [38, 30]]), anything).tolist()
    assert empty > full


def _expanded(word, names):
    expanded = string.Template(word).substitute(names)
    return expanded.split() if word.startswith("$") else [expanded]
