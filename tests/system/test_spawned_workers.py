"""macOS and Windows start each worker as a new Python, which inherits nothing."""

import json
import sys
from pathlib import Path
from types import SimpleNamespace

import pytest
from helpers import assert_same_run

import pgrun
from pgrun.system import processes

OWN_ENVIRONMENT = """
from gymnasium.envs.classic_control import CartPoleEnv

class Pole(CartPoleEnv):
    pass

def left(observation):
    return 0
"""


@pytest.fixture
def spawned(monkeypatch):
    """As on a Mac with two cores. Lists what each child was started to do."""
    started, start = [], processes.Child.__init__

    def noting(child, cores, serve, *arguments):
        assert cores.start_method == "spawn"
        started.append(serve.__module__.removeprefix("pgrun."))
        start(child, cores, serve, *arguments)

    monkeypatch.setattr(processes, "sys", SimpleNamespace(platform="darwin", modules=sys.modules))
    monkeypatch.setattr(processes.os, "cpu_count", lambda: 2)
    monkeypatch.setattr(processes.Child, "__init__", noting)
    Path("my_pole.py").write_text(OWN_ENVIRONMENT)
    yield started
    sys.modules.pop("my_pole", None)


LINE = "experiment=plain env=gym env.id=my_pole:Pole env.stateless=true updates=3 plot=false"


def test_a_sweep_trains_and_is_evaluated_as_in_one_process(spawned, command, train):
    alone = train(f"{LINE} num_seeds=2")
    expected = pgrun.evaluate(alone, against="my_pole:left", episodes=5)
    assert not spawned  # which would run the caller's script again

    command(f"{LINE} num_seeds=2 output_dir=sweep")
    command("eval sweep --trust --episodes 5 --against my_pole:left")
    assert spawned == ["system.pool"] * 4
    for seed, run in enumerate(alone):
        assert_same_run(run.directory, f"sweep/seed_{seed}")
        result = json.loads(Path(f"sweep/seed_{seed}/eval.json").read_text())
        assert result.items() <= expected[seed].items()


def test_workers_share_a_runs_episodes(spawned, command, train):
    (alone,) = train(LINE)
    command(f"{LINE} output_dir=run")
    assert spawned == ["rollout.workers"]
    assert_same_run(alone.directory, "run")
