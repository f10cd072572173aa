"""Settings come back as they were typed, and users' code cannot edit them."""

import json
import math
import shutil
import sys
import tempfile
from pathlib import Path

import argued
import numpy as np
import pytest
from helpers import ROOT, assert_same_run, settings_for
from hypothesis import example, given
from hypothesis import strategies as st

import pgrun
from pgrun.config.schema import parse_settings, to_dict
from pgrun.store import directory
from pgrun.store.checkpoint import Checkpoint, read_checkpoint, write_checkpoint
from pgrun.store.run import FORMAT, Run, format_of, read_run

SHOP = "experiment=plain env=gym env.id=argued:Shop-v0 cores=1"
LOOKALIKES = ["0", "1e3", "inf", ".inf", "null", "no", "~", "2001-01-01", "1:30", "${lr}", "<<", ""]
SCALARS = (
    st.none()
    | st.booleans()
    | st.integers(-(2**70), 2**70)
    | st.floats()
    | st.text()
    | st.sampled_from(LOOKALIKES)
    | st.binary()
)
VALUES = st.recursive(
    SCALARS, lambda inner: st.lists(inner) | st.dictionaries(SCALARS, inner), max_leaves=8
)


def settings_with(kwargs, seed=0):
    tree = to_dict(settings_for("experiment=plain"))
    plugin = {"_target_": "their.Class", "kwargs": kwargs}
    tree["env"] |= {"kwargs": kwargs, "wrappers": [plugin]}
    return parse_settings(tree | {"seed": seed, "net": plugin, "baseline": plugin, "loss": plugin})


@given(st.dictionaries(st.text(), VALUES))
@example({"table": {0: 1, "0": 2, 0.5: math.nan, None: b"\xff"}, "cap": -math.inf, "none": {}})
def test_settings_survive_the_config_the_plan_and_the_checkpoint(kwargs):
    with tempfile.TemporaryDirectory() as name, pytest.MonkeyPatch.context() as patch:
        root = Path(name).resolve()
        runs = [Run(root / f"seed_{seed}", settings_with(kwargs, seed)) for seed in (0, 1)]
        patch.setattr(Run, "write", lambda _: sys.exit())
        with pytest.raises(SystemExit):
            directory.lay_out(root, runs)
        patch.undo()
        directory.finish_laying_out(root)
        for run in runs:
            tensors = {"tally/counts": np.zeros(3, int)}
            write_checkpoint(Checkpoint(run.path, run.settings, tensors, 0, {}, 0.0))
            for found in (read_run(run.path).settings, read_checkpoint(run.path).settings):
                assert repr(found) == repr(run.settings) and repr(found.env.kwargs) == repr(kwargs)
                assert not found.differences(run.settings)


@pytest.mark.parametrize(
    ("one", "other"),
    [({0: 1}, {"0": 1}), (math.inf, None), (1, True), ({"a.b": 1}, {"a": {"b": 1}}), ({}, [])],
)
def test_arguments_that_look_alike_stay_apart(one, other):
    assert settings_with({"x": one}).differences(settings_with({"x": other}))
    assert settings_with({"x": one}).differences(settings_with({}))


def test_a_sweep_keeps_apart_what_json_would_join(train):
    runs = train(f"-m {SHOP} updates=1 +env.kwargs.anything=inf,null,-inf")
    saved = [read_run(run.directory).settings.env.kwargs["anything"] for run in runs]
    assert saved == [math.inf, None, -math.inf]


def test_every_command_gives_the_environment_what_was_typed(train, command):
    line = (
        f"{SHOP} +env.kwargs.prices={{0:2,1:3}} +env.kwargs.limit=inf +env.kwargs.orders=[1,2] "
        "+env.kwargs.anything=nan env.wrappers=[{_target_:argued.Hungry,meals:[1]}]"
    )
    argued.Shop.given.clear()
    train(f"{line} updates=2 output_dir=run")
    for more in ("eval run --episodes 2", "resume run updates=4", "export run --output p.pt2"):
        command(f"{more} --trust")
    assert_same_run("run", train(f"{line} updates=4")[0].directory)
    assert set(argued.Shop.given) == {"({0: 2, 1: 3}, inf, [1, 2], nan)"}


def test_a_value_that_cannot_be_saved_is_refused():
    with pytest.raises(pgrun.UsageError, match="cannot be saved"):
        settings_with({"where": Path("here")})


def test_arguments_that_format_1_saved_wrongly_are_recovered(command, refusal):
    """Its checkpoint has the keys as text, null for inf, and a list that had been eaten into."""
    for name in ("old", "edited"):
        shutil.copytree(ROOT / "tests/fixtures/format_1/arguments", name)
    typed = {"prices": {0: 2, 1: 3}, "limit": math.inf, "orders": [1, 2, 3, 4, 5]}
    assert pgrun.load("old", trust=True).env["kwargs"] == typed
    command("eval old --trust --episodes 3")
    assert json.loads(Path("old/eval.json").read_text())["mean_return"] >= 2

    Path("old/summary.json").unlink()  # so that resuming needs no new setting
    command("resume old --trust")
    assert format_of(Path("old/config.yaml").read_bytes()) == FORMAT
    Path("old/config.yaml").unlink()
    assert read_checkpoint(Path("old")).settings.env.kwargs == typed

    config = Path("edited/config.yaml")
    config.write_text(config.read_text().replace(".inf", "7"))
    assert "env.kwargs.limit=7" in refusal("resume edited --trust updates=4")
