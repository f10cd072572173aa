"""Settings, help, refusals and the Python entry point."""

import gc
import os
import random
import shutil
import signal
import subprocess
import threading
from pathlib import Path

import numpy as np
import pytest
import torch
import yaml
from helpers import PGRUN, ROOT, python, settings_for, shell, summary

import pgrun
from pgrun.config.checks import check
from pgrun.envs.catalogue import inspect_env

REFUSALS = {
    "gama=0.9": "Did you mean gamma?",
    "+gama=0.9": "Did you mean gamma?",
    "critic.rl=0.1": "Did you mean critic.lr?",
    "gamma=1.5": "gamma=1.5 is not allowed: it must be a number from 0 to 1",
    "gamma=nan": "gamma=nan",
    "gamma=0,98": "write a point",
    "lr=-1": "above 0",
    "lr=inf": "lr=inf",
    "lr=fast": "lr=fast",
    "episodes=2.5": "whole number",
    "budget.episodes=null": "no budget",
    "seed=-1": "seed=-1",
    "returns=togo": "Did you mean to_go?",
    "baseline=valeu": "Did you mean value?",
    "env=cartpol": "Did you mean cartpole?",
    "env=LunarLander-v3": "env=gym env.id=LunarLander-v3",
    "env=ALE/Pong-v5": "env=gym env.id=ALE/Pong-v5",
    "env=gym": "needs an id",
    "env=gym env.id=CartPol-v1": "CartPole",
    "env=gym env.id=absent:Maze-v0": "absent",
    "env.kwargs.size=5": "+env.kwargs.size",
    "+env.kwargs.size=5": "size",
    "env=gym env.id=toys:Spy-v0 +env.kwargs.does=text": "env.wrappers",
    "env=gym env.id=toys:Spy-v0 +env.kwargs.sees=text": "env.wrappers",
    "net._target_=absent.Net": "Cannot import absent.Net",
    "device=gpu": "auto, cpu, cuda or cuda:N",
    "device=cuda:99": "Use device=cpu",
    "net.hidden=[10000000,10000000]": "16,384",
    "net.hidden=[16000,16000,16000]": "parameters",
    "num_seeds=1000000000": "100,000",
    "steps_per_update=1e9": "One batch",
    "init.bias=[1]": "2 outputs",
    "baseline=mean episodes_per_update=1": "episodes_per_update to 2",
    "baseline=leave_one_out steps_per_update=500": "above the episode limit of 500",
    "returns=total critic.gae_lambda=0.9": "critic.gae_lambda=1",
    "returns=total normalize_advantages=true episodes_per_update=1": "normalize_advantages=false",
    "group_size=4": "shared_start=true",
    "group_size=3 shared_start=true": "a multiple",
    "natural.max_kl=0": "above 0",
    "update=per_step": "episodes_per_update=1",
    "gamma=1 critic.bootstrap=true": "gamma below 1",
    "episodes_per_update=2 steps_per_update=100": "one of",
    "hydra/launcher=basic": "Add -m",
    "-m gamma=0.9,1.1": "gamma=1.1",
    "-m baseline=none,mean episodes_per_update=4,1": "baseline=mean",
    "-m seed=0,2 num_seeds=3": "Seed 2 would run twice",
    "-m lr=1e-3,0.001": "would run twice",
    "-m seed=range(1000000000)": "100,000",
    "-m lr=range(0)": "no values",
    "resum": "Did you mean resume?",
    "gamma 0.9": "key=value",
    "--gamma=0.9": "key=value",
    "batch=4": "episodes_per_update",
    "--config-dir absent": "not a directory",
    "eval absent": "not a directory",
    "report .": "no pgrun run",
    "resume .": "no pgrun run",
}


@pytest.mark.parametrize(("line", "expected"), REFUSALS.items())
def test_bad_input_gets_one_line_and_writes_nothing(refusal, line, expected):
    assert expected in refusal(line)
    assert not [path for path in Path().rglob("*") if path.is_file()]


def test_a_missing_extra_is_named():
    code = "import sys; sys.modules['Box2D'] = None; from pgrun.cli.main import main; sys.stderr = sys.stdout; main(['env=lunarlander'])"
    assert '-m pip install -e ".[box2d]"' in python(code)


def test_an_unwritable_directory(refusal):
    Path("file").touch()
    assert "Cannot write" in refusal("output_dir=file/run")


@pytest.mark.parametrize("line", ["--help", "--version", "--cfg job", "gama=1", "resume --help"])
def test_quick_answers_do_not_import_torch(line):
    imports = shell(line, env={"PYTHONPROFILEIMPORTTIME": "1"}).stderr
    assert "pgrun.cli" in imports and " torch\n" not in imports


def test_help_shows_examples_and_choices():
    text = shell("--help").stdout
    assert all(
        part in text
        for part in ("pgrun env=cartpole", "halfcheetah", "leave_one_out", "pgrun resume")
    )
    assert shell("--version").stdout == f"pgrun {pgrun.__version__}\n"


def test_typed_settings_beat_the_recipe(command):
    shown = yaml.safe_load(
        command(
            "experiment=textbook env=acrobot net=large steps=1e4 steps_per_update=900 --cfg job"
        ).output
    )
    assert (shown["episodes"], shown["steps"], shown["episodes_per_update"]) == (None, 10000, None)
    assert shown["net"]["hidden"] == [256, 256] and shown["gamma"] == 0.98
    assert (shown["env"]["id"], shown["env"]["max_episode_steps"]) == ("Acrobot-v1", None)


@pytest.mark.parametrize("env", ["cartpole", "pendulum", "hopper"])
def test_no_tuning_leaks_into_plain(env):
    plain = settings_for(f"experiment=plain env={env}")
    assert (plain.baseline.name, plain.lr, plain.normalize_observations, plain.lr_decay) == (
        "none",
        1e-3,
        False,
        False,
    )


def test_textbook_is_the_classic_recipe():
    s = settings_for("experiment=textbook")
    assert (s.env.max_episode_steps, s.env.solved_at, s.net.hidden, s.net.activation) == (
        200,
        195,
        [128],
        "relu",
    )
    assert (s.lr, s.gamma, s.returns, s.baseline.name, s.episodes_per_update, s.episodes) == (
        1e-3,
        0.98,
        "to_go",
        "none",
        1,
        1000,
    )


@pytest.mark.parametrize(
    "env", sorted({path.stem for path in (ROOT / "conf/env").iterdir()} - {"gym"})
)
def test_every_tuned_recipe_is_valid(env):
    settings = settings_for(f"env={env}")
    if settings.env.id.endswith("-v5"):
        pytest.importorskip("mujoco")
    if env == "lunarlander":
        pytest.importorskip("Box2D")
    check(settings, inspect_env(settings.env))  # which raises at any fault


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
def test_a_users_yaml_wins_however_it_was_saved(command, encoding):
    files = {
        "env/cartpole.yaml": "id: CartPole-v0  # café\n",
        "experiment/mine.yaml": "# @package _global_\ndefaults:\n  - plain\n  - _self_\nlr: 3e-4\nsteps: 1_000\n",
    }
    for name, text in files.items():
        Path("conf", name).parent.mkdir(parents=True)
        Path("conf", name).write_text(text, encoding, newline="\r\n")
    shown = yaml.safe_load(command("--config-dir conf experiment=mine --cfg job").output)
    assert (shown["env"]["id"], shown["lr"]) == ("CartPole-v0", 3e-4)
    assert (shown["steps"], shown["episodes"]) == (1000, None), (
        "a file's budget replaces the recipe's"
    )


def test_a_users_top_level_file_is_used_or_they_are_told(command, refusal):
    Path("config.yaml").write_text("gamma: 0.5\n")
    assert "--config-name" in refusal("--config-dir .")
    Path("config.yaml").write_text(
        (ROOT / "conf/config.yaml").read_text().replace("seed: 0", "seed: 7")
    )
    assert "seed: 7" in command("--config-dir . --cfg job").output
    Path("config.yaml").rename("old.txt")
    Path("mine.yaml").write_text("defaults: [config, _self_]\ngamma: 0.5\n")
    assert "gamma: 0.5" in command("--config-dir . --config-name mine --cfg job").output
    Path("mine.yaml").write_text("gamma: [0.5\n")
    assert "mine.yaml is not valid YAML" in refusal("--config-dir . --config-name mine")


def test_a_run_says_what_it_does_and_where_it_went(command):
    output = command("episodes=16 entropy_bonus=0.01 output_dir=run").output
    for part in (
        "returns=to_go baseline=value",
        "entropy_bonus=0.01",
        "final_return",
        "tensorboard --logdir run",
    ):
        assert part in output
    assert Path("run/returns.png").read_bytes().startswith(b"\x89PNG")


def test_a_terminal_gets_a_progress_bar():
    termios = pytest.importorskip("termios")
    ours, theirs = os.openpty()
    termios.tcsetwinsize(theirs, (24, 120))
    subprocess.run(
        [PGRUN, "episodes=200", "plot=false"], stderr=theirs, stdout=subprocess.DEVNULL, check=True
    )
    shown = os.read(ours, 100_000).decode()
    assert all(part in shown for part in ("%|", "episodes, return", "steps/s", "left"))


@pytest.mark.parametrize("launch", ["", "-m lr=0.01,0.02", "-m lr=0.01,0.02 hydra/launcher=basic"])
def test_awkward_paths(command, monkeypatch, launch):
    name = "a=b [1] ~'实验'"
    Path(name).mkdir()
    monkeypatch.chdir(name)
    command(f"episodes=8 plot=false {launch}", f"output_dir={name}")
    command(f"episodes=8 plot=false {launch}")
    assert sorted(os.listdir()) == [name, "outputs"]
    command("resume", name, "episodes=16")
    command("eval --episodes 2", name)


def test_hydras_own_directory_settings(train):
    assert train("episodes=8 hydra.run.dir=here")[0].directory == Path("here").absolute()
    assert (
        train("-m episodes=8 lr=0.1,1 hydra.sweep.dir=there")[0].directory
        == Path("there/lr_0.1/seed_0").absolute()
    )


def test_launches_never_share_or_overwrite_a_directory(train, refusal):
    assert len({train("episodes=1")[0].directory for _ in range(4)}) == 4
    train("episodes=8 num_seeds=2 output_dir=taken")
    before = {path: path.read_bytes() for path in Path("taken").rglob("*") if path.is_file()}
    for line in ("output_dir=taken", "-m lr=1,2 hydra.sweep.dir=taken", "output_dir=taken/seed_1"):
        assert "already holds" in refusal(line)
    assert all(path.read_bytes() == content for path, content in before.items())


def test_training_from_python_leaves_global_state_alone(train):
    def global_state():
        return (
            torch.get_num_threads(), torch.get_default_dtype(), torch.is_grad_enabled(),
            torch.get_rng_state().tolist(), np.random.get_state()[1].tolist(), random.getstate(),
            gc.isenabled(), gc.get_threshold(), gc.get_freeze_count(), np.geterr(),
            [signal.getsignal(number) for number in signal.valid_signals()],
            threading.active_count(), list(os.sys.path), dict(os.environ), os.getcwd(),
        )  # fmt: skip

    expected = train("episodes=16")[0].final_return
    train("episodes=16 net._target_=toys.NoisyNet")  # libraries may set things up on import
    torch.set_default_dtype(torch.float64)
    try:
        with torch.no_grad():
            before = global_state()
            results = [
                train(f"episodes=16 {line}")
                for line in ("", "num_seeds=3", "net._target_=toys.NoisyNet")
            ]
            pgrun.load(results[0][0].directory)
            assert global_state() == before
    finally:
        torch.set_default_dtype(torch.float32)
    assert results[0][0].final_return == results[1][0].final_return == expected
    assert summary(results[1][2].directory)["seed"] == 2


def test_training_from_a_thread_and_inside_another_hydra_program(train):
    import hydra

    results = []
    with hydra.initialize(version_base="1.2"):
        thread = threading.Thread(target=lambda: results.extend(train("episodes=8")))
        thread.start()
        thread.join()
        assert (
            hydra.compose(overrides=["+x=1"]) == {"x": 1} and str(hydra.version.getbase()) == "1.2"
        )
    assert results[0].status == "finished"


def test_the_template_works_from_its_own_folder():
    shutil.copytree(ROOT / "examples/template", "project")
    assert (
        shell(
            "--config-dir conf env=maze steps=30000 plot=false output_dir=one", cwd="project"
        ).returncode
        == 0
    )
    assert summary("project/one")["final_return"] > -8
    done = shell(
        "--config-dir conf -m experiment=careful env.kwargs.size=4,6 episodes=32 plot=false",
        cwd="project",
    )
    assert done.returncode == 0 and "hidden=[32]" in done.stdout


def test_without_a_terminal_progress_is_plain_lines(command, monkeypatch):
    monkeypatch.setattr("pgrun.runner.progress._PLAIN_LINE_SECONDS", 0)
    output, errors = command("episodes=16 plot=false")
    assert "100% 16 episodes, return" in output and "\r" not in output + errors
