"""Runs that a released pgrun saved still evaluate, resume and export.

Each fixture holds what that release made of it: eval.json, and its logs after two more updates.
"""

import json
import shutil
from pathlib import Path

import numpy as np
import pytest
import torch
from helpers import ROOT

import pgrun
from pgrun.store.tables import read_table

SAVED = sorted(path.parent for path in (ROOT / "tests/fixtures").glob("*/*/eval.json"))
pytestmark = pytest.mark.parametrize("saved", SAVED, ids=lambda p: f"{p.parent.name}/{p.name}")


@pytest.fixture(autouse=True)
def _copy(saved, _own_directory):
    shutil.copytree(saved, "old")


def test_it_evaluates_as_it_did(command, saved):
    command("eval old --episodes 3 --trust")
    now, then = (json.loads((folder / "eval.json").read_text()) for folder in (Path("old"), saved))
    assert now["returns"] == pytest.approx(then["returns"], rel=1e-5)


def test_it_resumes_as_it_did(command, saved):
    command("resume old updates=4 --trust")
    for log in ("episodes", "updates"):
        now, then = read_table(Path(f"old/{log}.csv")), read_table(saved / f"resumed_{log}.csv")
        if saved.name == "gaussian":  # that release measured GAE's fit against its own values
            then.pop("train/baseline_fit", None)
        if saved.name == "stateful":  # and this one logged the return above a wrapper
            then.pop("episode_return", None)
            then.pop("train/gradient_norm", None)  # and a whole batch's norm, under clipped
        for column, expected in then.items():
            np.testing.assert_allclose(now[column], expected, rtol=1e-3, atol=1e-4, err_msg=column)


def test_its_export_acts_as_it_does(command, saved):
    command("export old --greedy --output p.pt2 --trust")
    policy = pgrun.load(saved, trust=True)
    seen = np.random.default_rng(0).normal(size=(20, *policy.observation_shape)).astype("f4")
    memory = [torch.zeros(20, policy.memory_size)] if policy.memory_size else []
    exported = torch.export.load("p.pt2").module()(torch.from_numpy(seen), *memory)
    acted = [policy.act(one, greedy=True) for one in seen]
    if memory:
        exported, acted = exported[0], [action for action, _ in acted]
    np.testing.assert_allclose(exported, acted, atol=1e-5)
