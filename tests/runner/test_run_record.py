"""A run records what it is when it is laid out, so that no later command has to guess."""

import codecs
import dataclasses
import functools
import json
import os
import shlex
import sys
import tracemalloc
from pathlib import Path

import numpy as np
import pytest
import yaml
from everyday import Base
from helpers import assert_same_run, csv_rows, shell, summary

import pgrun
from pgrun.envs.making import id_for

SHOP = """
import os
from everyday import Base

class Stand(Base):
    def __init__(self, csv=None, token="", table=None):
        super().__init__()
        self.pay = float(open(csv).read()) if csv else len(token) + (table or {}).get("1", 0)
        self.pay += float(os.environ.get("LEVEL", 0))

    def step(self, action):
        if os.path.exists("stop"):
            raise KeyboardInterrupt
        observation, _, _, _, info = super().step(action)
        return observation, self.pay, True, False, info
"""
BRIEF = "experiment=plain updates=2 episodes_per_update=2 cores=1 plot=false"
E = f"{BRIEF} env.id=recorded_shop:Stand"


@pytest.fixture(autouse=True)
def _shop():
    Path("recorded_shop.py").write_text(SHOP)
    yield
    for name in ("recorded_shop", "my_baseline"):
        sys.modules.pop(name, None)


def edit(module, old, new):
    path = Path(f"{module}.py")
    path.write_text(path.read_text().replace(old, new))
    del sys.modules[module]


def report_rows(command, folder="runs"):
    command(f"report {folder} --output out")
    return csv_rows("out/results.csv")


def test_a_run_that_has_not_started_knows_its_variables(command, refusal, monkeypatch):
    Path("stop").touch()
    command(f"-m {E} seed=1,2 +hydra.job.env_set.LEVEL=${{seed}} output_dir=runs", status=130)
    Path("stop").unlink()
    monkeypatch.setenv("LEVEL", "1")
    assert "seed_2 was given hydra.job.env_set.LEVEL" in refusal("resume runs --trust")
    for seed in (1, 2):
        monkeypatch.setenv("LEVEL", str(seed))
        command(f"resume runs/seed_{seed} --trust")
        assert summary(f"runs/seed_{seed}")["final_return"] == seed
    assert [row["seeds"] for row in report_rows(command)] == ["1", "1"]


def test_only_the_environments_code_defines_a_task(train, command):
    Path("my_baseline.py").write_text(
        "class Flat:\n def __init__(self, size): pass\n"
        " def predict(self, steps): return steps.returns * 0 + 1"
    )
    train(f"{BRIEF} baseline=value output_dir=runs/a")
    train(f"{BRIEF} baseline._target_=my_baseline.Flat output_dir=runs/b")
    edit("my_baseline", "+ 1", "+ 20")
    train(f"{BRIEF} baseline._target_=my_baseline.Flat output_dir=runs/c")
    assert [row["rank"] for row in report_rows(command)] == ["1", "2", "3"]


def test_an_extension_is_recorded_and_explained(train, command):
    train("episodes=16 output_dir=runs/extended")
    train("episodes=32 seed=1 output_dir=runs/fresh")
    assert (
        "goes on from 50% of its first value" in command("resume runs/extended episodes=32").errors
    )
    assert {row["extended_from"] for row in report_rows(command)} == {"", "16 episodes"}


def test_without_decay_an_extended_run_is_one_more_seed(train, command):
    train("episodes=16 lr_decay=false output_dir=runs/extended")
    train("episodes=32 lr_decay=false seed=1 output_dir=runs/fresh")
    command("resume runs/extended episodes=32")
    assert [row["seeds"] for row in report_rows(command)] == ["2"]


def test_the_origins_digest_is_part_of_a_run(train, command):
    train(f"{BRIEF} output_dir=origin")
    train(f"{BRIEF} init.from=origin lr=0.1 output_dir=runs/early")
    command("resume origin updates=4")
    train(f"{BRIEF} init.from=origin lr=0.2 output_dir=runs/late")
    assert len({row["data.init.from"] for row in report_rows(command)}) == 2


def test_a_file_that_an_argument_names_has_its_digest(train, command):
    line = f"{E} +env.kwargs.csv=d.csv"
    Path("d.csv").write_text("3")
    train(f"{line} output_dir=runs/a")
    Path("d.csv").write_text("5")
    train(f"{line} seed=1 output_dir=runs/b")
    assert [(row["seeds"], row["rank"]) for row in report_rows(command)] == [("1", "")] * 2
    assert "data.env.kwargs.csv=" in command("eval runs/a --trust --episodes 2").output
    assert not Path("runs/a/eval.json").exists()
    assert "data of env.kwargs.csv has changed" in command("resume runs/a updates=3 --trust").errors


def test_a_file_that_the_run_writes_is_not_its_data(train, command):
    train(f"{E} +env.kwargs.token=trace.log output_dir=run")
    for updates in (3, 4):
        Path("trace.log").write_text(str(updates))
        assert "changed" not in command(f"resume run updates={updates} --trust").errors


def test_edited_code_is_evaluated_as_a_changed_task(train, command):
    train(f"{E} output_dir=run")
    command("eval run --trust --episodes 2")
    before = Path("run/eval.json").read_bytes()
    edit("recorded_shop", "self.pay, True", "self.pay + 7, True")
    assert "code.recorded_shop=" in command("eval run --trust --episodes 2").output
    (changed,) = (json.loads(path.read_text()) for path in Path("run").glob("eval_*.json"))
    assert list(changed["changed"]) == ["code.recorded_shop"] and changed["mean_return"] == 7
    assert Path("run/eval.json").read_bytes() == before


def test_a_function_whose_variable_has_moved_on_is_a_changed_task():
    namespace = {}
    exec(SHOP, namespace)
    runs = []
    for namespace["token"] in ("a", "abc"):
        env = eval("lambda: Stand(token=token)", namespace)
        runs += pgrun.train(BRIEF.split(), env=env)
    first, second = pgrun.evaluate(runs, episodes=2)
    assert list(first["changed"]) == ["env.id"] and not second["changed"]
    assert not (runs[0].directory / "eval.json").exists()


def test_text_from_the_process_environment_is_never_written(command, refusal, monkeypatch):
    monkeypatch.setenv("TOKEN", "hunter2")
    printed = [
        command(f"-m {E} lr=0.1,0.2 +env.kwargs.token=${{oc.env:TOKEN}} plot=true output_dir=runs"),
        command("report runs"),
        command("eval runs --trust --episodes 2"),
        command("export runs/lr_0.1/seed_0 --trust --output runs/p.pt2"),
    ]
    assert summary("runs/lr_0.1/seed_0")["final_return"] == len("hunter2")
    written = [path.read_bytes() for path in Path("runs").rglob("*") if path.is_file()]
    assert "hunter2" not in str(printed) and b"hunter2" not in b"".join(written)
    monkeypatch.delenv("TOKEN")
    assert "Set TOKEN" in refusal("eval runs/lr_0.1/seed_0 --trust")


def test_a_runs_directory_serves_as_a_config_folder(train):
    (run,) = train("experiment=textbook episodes=20 seed=3 baseline=running")
    (again,) = train(f"--config-dir {run.directory}")
    assert again.directory != run.directory
    assert_same_run(run.directory, again.directory)


def test_a_run_without_its_checkpoint_is_not_overwritten(train, refusal):
    train("episodes=16 output_dir=run")
    Path("run/checkpoint.safetensors").unlink()
    before = Path("run/episodes.csv").read_bytes()
    assert "checkpoint.safetensors is gone" in refusal("resume run episodes=32")
    assert Path("run/episodes.csv").read_bytes() == before


def test_logs_that_an_editor_saved_again_resume(train, command):
    train(f"{BRIEF} output_dir=run")
    for path in Path("run").glob("*.csv"):
        path.write_bytes(codecs.BOM_UTF8 + path.read_bytes().replace(b"\n", b"\r\n"))
    command("resume run updates=4")
    assert_same_run("run", train(f"{BRIEF} updates=4")[0].directory, budget_differs=True)


@pytest.mark.parametrize(
    ("line", "expected"),
    [
        ("net._target_=toys.NoisyNet net.hidden=[8]", "use +net.kwargs.hidden="),
        ("-m update=natural lr=0.1,0.2", "lr has no effect with update=natural"),
        ("baseline=none critic.lr=0.1", "critic.lr has no effect with baseline=none"),
    ],
)
def test_a_typed_setting_takes_effect_or_is_refused(refusal, line, expected):
    assert expected in refusal(line)


def test_a_typed_null_takes_that_budget_away(command):
    Path("conf/experiment").mkdir(parents=True)
    Path("conf/experiment/both.yaml").write_text(
        "defaults: [general, _self_]\nbudget: {updates: 9}"
    )
    line = "--config-dir conf --cfg job experiment=both"
    assert "\nupdates: 9\n" in command(line).output
    shown = command(f"{line} updates=null").output
    assert "\nupdates: null\n" in shown and "\nsteps: 500000\n" in shown


def test_a_setting_may_be_idle_in_part_of_a_sweep(train):
    assert len(train(f"-m {BRIEF} baseline=none,value critic.lr=0.1")) == 2


def test_an_activation_keeps_the_convolutions(train):
    (run,) = train("env.id=test_images:Spot net.activation=tanh updates=1 episodes_per_update=2")
    assert (run.config["net"]["name"], run.config["net"]["activation"]) == ("conv", "tanh")


def test_naming_a_recipes_own_environment_keeps_its_keys(command):
    Path("experiment").mkdir()
    Path("experiment/mine.yaml").write_text(
        "defaults: [plain, _self_]\nenv: {max_episode_steps: 200}"
    )

    def shown(env):
        output, errors = command(f"--cfg job --config-dir . experiment=mine env={env}")
        return yaml.safe_load(output)["env"]["max_episode_steps"], errors

    assert shown("cartpole") == (200, "")
    limit, errors = shown("acrobot")
    assert limit is None and errors.count("\n") == 1 and "env.max_episode_steps" in errors


def test_a_swept_recipe_is_the_one_column(command):
    line = "-m experiment=tuned/gym,natural,clipped episodes=4 episodes_per_update=2 plot=false"
    lines = command(f"{line} cores=1").output.splitlines()
    (heading,) = (line for line in lines if line.startswith("#"))
    assert heading.split()[:3] == ["#", "experiment", "seeds"]


def test_the_printed_command_continues_a_run_on_the_users_environment(command, refusal):
    command(f"{E} output_dir=run")
    printed = refusal(f"{E} output_dir=run").partition("continue it: ")[2]
    command("", *shlex.split(printed)[1:], "updates=3")
    assert summary("run")["updates"] == 3


def test_python_values_need_no_spelling():
    @dataclasses.dataclass
    class Always:
        action: int

        def __call__(self, observation):
            return self.action

    (run,) = pgrun.train(
        {"env.kwargs.table": {"1": 2}, "updates": 1, "plot": False}, env="recorded_shop:Stand"
    )
    (result,) = pgrun.evaluate(run, against=[Always(0), Always(1)], episodes=2)
    assert [rule["mean_return"] for rule in result["against"].values()] == [2, 2]


def test_a_bound_array_is_hashed_and_not_spelled_out():
    array = np.zeros(2**21)
    tracemalloc.start()
    first = id_for(functools.partial(Base, array))
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    array[-1] = 1
    assert peak < 1.5 * array.nbytes and id_for(functools.partial(Base, array)) != first


@pytest.mark.skipif(os.name == "nt", reason="has no ASCII locale")
def test_settings_print_under_an_ascii_locale():
    Path("mine.yaml").write_text("defaults: [config, _self_]\nenv: {kwargs: {name: café}}", "utf-8")
    ascii_only = {"LC_ALL": "C", "PYTHONCOERCECLOCALE": "0", "PYTHONUTF8": "0"}
    done = shell("--config-dir . --config-name mine --cfg job", env=ascii_only)
    assert done.returncode == 0 and "name: caf" in done.stdout, done.stderr
