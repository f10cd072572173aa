"""`env=` as a class or a function, from a module or from a notebook."""

import functools
import sys
import threading
from pathlib import Path

import gymnasium as gym
import pytest
from helpers import csv_rows, summary

import pgrun
from pgrun.envs import making
from pgrun.envs.making import id_for

SHORT = {"updates": 1, "episodes_per_update": 2, "plot": False}
CELL = """
import functools
import gymnasium as gym
import numpy as np

PRICES = np.array([1.0])

def takings(demand):
    return float(demand * PRICES[0])

class Kiosk(gym.Env):
    observation_space, action_space = gym.spaces.Discrete(2), gym.spaces.Discrete(2)

    def __init__(self, demand=3):
        super().__init__()
        self.demand = demand

    @property
    def is_open(self):
        return self.demand not in {"never", "rarely"}

    def reset(self, seed=None, options=None):
        return 0, {}

    def step(self, action):
        return 0, takings(self.demand), self.is_open, False, {}
"""


def notebook(source=CELL):
    exec(source, cells := {"__name__": "__main__"})
    return cells


def test_every_kind_of_factory_trains_in_workers():
    kiosk = notebook()["Kiosk"]
    envs = [kiosk, functools.partial(kiosk, demand=4), lambda: kiosk(5), lambda: kiosk(6)]
    runs = pgrun.train(
        SHORT | {"num_seeds": 2, "cores": 2, "output_dir": "all"}, sweep={"env": envs}
    )
    assert [run.final_return for run in runs] == [3, 3, 4, 4, 5, 5, 6, 6]
    assert len(csv_rows("all/results.csv")) == 4


def test_a_report_pools_only_the_same_code(command):
    for seed, source in enumerate([CELL, f"# again\n{CELL}", CELL.replace("demand *", "demand +")]):
        pgrun.train(SHORT | {"seed": seed}, env=notebook(source)["Kiosk"])
    command("report outputs")
    assert sorted(row["seeds"] for row in csv_rows("outputs/report/results.csv")) == ["1", "2"]


def test_a_registered_class_that_is_redefined_is_another_experiment(monkeypatch):
    for seed, source in enumerate([CELL, CELL, CELL.replace("demand=3", "demand=4")]):
        spec = gym.envs.registration.EnvSpec("Cell-v0", notebook(source)["Kiosk"])
        monkeypatch.setitem(gym.registry, "Cell-v0", spec)
        pgrun.train(SHORT | {"seed": seed, "output_dir": f"run{seed}"}, env="Cell-v0")
    first, again, changed = (summary(f"run{seed}")["sources"] for seed in range(3))
    assert first == again != changed


@pytest.mark.parametrize(
    "edit",
    [("[1.0]", "[2.0]"), ("demand *", "demand +"), ("demand=3", "demand=4"), ("rarely", "often")],
)
@pytest.mark.parametrize("factory", ["Kiosk", "lambda: Kiosk()", "functools.partial(Kiosk)"])
def test_an_id_follows_all_that_the_factory_depends_on(factory, edit):
    first, again, edited = (
        id_for(eval(factory, notebook(source)))
        for source in (CELL, f"\n{CELL}", CELL.replace(*edit))
    )
    assert first == again != edited and first.startswith("Kiosk@")


def test_training_leaves_an_id_as_it_was():
    kiosk = notebook()["Kiosk"]
    (run,) = pgrun.train(SHORT, env=kiosk)
    assert id_for(kiosk) == run.config["env"]["id"]


def test_closures_differ_by_what_they_hold():
    def holding(value):
        return lambda: value

    lock = threading.Lock()
    values = [1, 1.0, [1], {"a": 1}, {"a": 2}, lock, threading.Lock(), [[1], 2], [[1, 2]]]
    assert len({id_for(holding(value)) for value in values}) == len(values)
    assert id_for(holding(lock)) == id_for(holding(lock))


def test_code_that_was_redefined_is_a_changed_task(command):
    cells = notebook()
    pgrun.train(SHORT | {"output_dir": "run"}, env=eval("lambda: Kiosk()", cells))
    command("eval run --episodes 1")
    before = Path("run/eval.json").read_bytes()
    exec(CELL.replace("demand *", "demand +"), cells)
    assert "env.id=Kiosk@" in command("eval run --episodes 1").output
    assert Path("run/eval.json").read_bytes() == before
    assert len(list(Path("run").glob("eval_id_Kiosk*.json"))) == 1


def test_a_function_must_make_a_new_environment_each_time():
    kiosk = notebook()["Kiosk"]()
    (run,) = pgrun.train(SHORT, env=lambda: kiosk)
    assert run.status == "failed" and "the same environment twice" in run.error


def test_another_process_loads_the_policy_but_cannot_play(refusal, monkeypatch):
    settings = SHORT | {"output_dir": "run", "env.kwargs.demand": 7}
    assert pgrun.train(settings, env=notebook()["Kiosk"])[0].final_return == 7
    monkeypatch.setattr(making, "_local", {})
    assert pgrun.load("run").act(0) in (0, 1)
    for line in ("eval run", "resume run updates=2", "variance run"):
        assert "top level of a module" in refusal(line)


@pytest.mark.parametrize("is_registered", [False, True])
def test_an_importable_class_is_recorded_by_name(command, monkeypatch, is_registered):
    Path("kiosks.py").write_text(CELL)
    monkeypatch.syspath_prepend(Path.cwd())
    if is_registered:  # an id that Gymnasium would take the class's name for
        spec = gym.envs.registration.EnvSpec("Kiosk-v0", "kiosks:Kiosk", kwargs={"demand": 9})
        monkeypatch.setitem(gym.registry, "Kiosk-v0", spec)
    kiosk = __import__("kiosks").Kiosk
    (run,) = pgrun.train(SHORT | {"output_dir": "run"}, env=kiosk)
    assert (
        run.config["env"]["id"] == "kiosks:Kiosk" + "()" * is_registered and run.final_return == 3
    )
    del sys.modules["kiosks"]
    assert pgrun.load("run").act(1) in (0, 1) and "kiosks" not in sys.modules
    command("resume run updates=2 --trust")
    del sys.modules["kiosks"]
    assert len(csv_rows("run/episodes.csv")) == 4
