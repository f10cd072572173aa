"""What trains is what was typed: interpolations, groups, env.id and Hydra's own settings."""

import itertools
import json
import logging
import os
from pathlib import Path

import gymnasium as gym
import pytest
import yaml
from gymnasium.envs.classic_control import CartPoleEnv
from helpers import settings_for, shell
from hydra.core.hydra_config import HydraConfig
from hydra.experimental.callback import Callback
from hydra.types import RunMode
from omegaconf import OmegaConf

from pgrun.config.command import Command, parse_override
from pgrun.config.compose import Composer, own_hydra_state
from pgrun.config.hydra_internals import ConfigLoaderImpl
from pgrun.config.loader import Loader
from pgrun.config.schema import with_budget_and_batch

QUICK = "updates=1 episodes_per_update=2 cores=1"
FILES = {
    "experiment/inline": "defaults: [plain, _self_]\nenv: {id: CartPole-v1, solved_at: 7}\nnet: {hidden: [8]}",
    "experiment/linked": "defaults: [plain, _self_]\ncritic:\n  lr: ${lr}\nnet:\n  hidden: ['${seed}']",
    "experiment/named": "defaults: [plain]\na: ${hydra:job.override_dirname}\nb: ${hydra:overrides.task}\nc: ${hydra:job.id}",
    "experiment/short": "defaults: [plain, _self_]\nenv: {max_episode_steps: 9}",
    "experiment/moves": "defaults: [plain, _self_]\nhydra: {job: {chdir: true}}",
    "experiment/loud": "defaults: [plain, _self_]\nhydra: {verbose: true}",
    "experiment/tuned/hill": "defaults: [tuned/gym, _self_]\ngamma: 0.5\nenv: {compiled: false}",
    "env/hill": "id: MountainCar-v0\nsolved_at: 1",
    "swing": "defaults: [config, _self_]\nenv: {id: Pendulum-v1}",
    "more/critic/slow": "lr: 0.25",
    "more/critic/fast": "lr: 0.5",
}


@pytest.fixture(autouse=True)
def _files():
    for name, text in FILES.items():
        Path("conf", name).parent.mkdir(parents=True, exist_ok=True)
        Path("conf", f"{name}.yaml").write_text(text)


@pytest.fixture
def shown(command):
    return lambda line: yaml.safe_load(command(f"--config-dir conf --cfg job {line}").output)


def saved(root):
    paths = sorted(Path(root).glob("*/seed_*/config.yaml"))
    return [yaml.safe_load(path.read_text()) for path in paths]


@pytest.mark.parametrize(
    "grid",
    [
        "env=cartpole,pendulum net=small,large gamma=0.9,1 net.activation=relu,tanh",
        "experiment=textbook,corridor critic.lr=${lr} lr=0.1,0.2 stop_at=null,3",
        "+env.kwargs.g=1,a net.hidden=[8],[4] baseline=none,value",
        "critic.lr=0.1,0.2 critic={lr:0.5} seed=1,2",
        "experiment=linked,inline lr=0.1,${gamma} seed=1,${hydra:job.num}",
        "experiment=named lr=1,2",
        "+a=${hydra:runtime.choices.net} +b=${oc.select:c,0} +c=1,2 +d=${critic} critic.lr=1,2",
        "hydra.searchpath=[conf/more] +critic=slow,fast lr=1,2",
    ],
)
def test_each_jobs_config_equals_what_hydra_composes(grid):
    def values(text):
        return [text] if text.startswith("${oc") else text.split(",")

    axes = {k: values(v) for k, _, v in (item.partition("=") for item in grid.split())}
    for_hydra = [f"{key}={axes.pop(key)[0]}" for key in list(axes) if key.startswith("hydra.")]
    with own_hydra_state():
        composer = Composer(Command(list(map(parse_override, grid.split())), True, "conf"))
        stock = ConfigLoaderImpl(composer.loader.get_search_path())
        sweep = stock.load_configuration("config", for_hydra, RunMode.MULTIRUN)
        jobs = zip(composer.grid(), itertools.product(*axes.values()), strict=True)
        for number, (overrides, chosen) in enumerate(jobs):
            job = [f"{key}={value}" for key, value in zip(axes, chosen, strict=True)]
            ours = composer.job(overrides, number, Path()).tree
            hydras = stock.load_sweep_config(sweep, job)
            hydras.hydra.job.num = hydras.hydra.job.id = number
            HydraConfig.instance().set_config(hydras)
            expected = OmegaConf.masked_copy(hydras, [key for key in hydras if key != "hydra"])
            assert ours == with_budget_and_batch(
                OmegaConf.to_container(expected, resolve=True), axes
            )


def test_plain_values_are_not_composed_anew(train, monkeypatch):
    calls, load = [], Loader.load_configuration
    monkeypatch.setattr(Loader, "load_configuration", lambda *a: calls.append(a) or load(*a))
    train(f"-m {QUICK} lr=0.1,0.2 gamma=0.5,0.6,0.7 critic.lr=${{lr}}")
    assert len(calls) == 1


@pytest.mark.parametrize("launcher", ["pgrun", "basic"])
def test_each_job_resolves_its_own_interpolations(train, launcher):
    line = "lr=0.01,0.02 critic.lr=${lr} seed=${hydra:job.num} hydra.sweeper.max_batch_size=1"
    runs = train(rf"-m {QUICK} {line} hydra/launcher={launcher} output_dir=\${{s}}")
    assert [run.status for run in runs] == ["finished"] * 2
    assert [(c["critic"]["lr"], c["seed"]) for c in saved("${s}")] == [(0.01, 0), (0.02, 1)]


@pytest.mark.parametrize("launcher", ["pgrun", "basic"])
def test_typed_groups_replace_a_recipes_keys(train, launcher):
    line = "--config-dir conf experiment=inline env=acrobot,pendulum net=linear,small"
    train(f"-m {QUICK} {line} hydra/launcher={launcher} output_dir=s")
    assert [(c["env"]["id"], c["env"]["solved_at"], c["net"]["hidden"]) for c in saved("s")] == [
        (*env, hidden)
        for env in (("Acrobot-v1", -100), ("Pendulum-v1", None))
        for hidden in ([], [128])
    ]


def test_a_recipes_keys_hold_for_groups_that_are_not_typed(shown):
    settings = shown("experiment=inline net=large net.activation=relu")
    assert settings["env"]["solved_at"] == 7
    assert (settings["net"]["hidden"], settings["net"]["activation"]) == ([256, 256], "relu")
    assert shown("--config-name swing env=acrobot")["env"]["id"] == "Acrobot-v1"
    assert not shown("env=hill")["env"]["compiled"], "its own recipe may change an environment"


@pytest.mark.parametrize(
    ("line", "same_as"),
    [
        ("env.id=Pendulum-v1", "env=pendulum"),
        ("env={id:Pendulum-v1}", "env=pendulum"),
        ("env.id=${oc.decode:Pendulum-v1}", "env=pendulum"),
        ("--config-name swing", "env=pendulum"),
        ("env.id=mine:Class", "env=gym env.id=mine:Class"),
        ("env.id=MountainCar-v0", "env=hill env.solved_at=null"),
        ("experiment=textbook env.id=CartPole-v1", "experiment=textbook"),
        ("experiment=textbook env.id=Acrobot-v1", "experiment=textbook env=acrobot"),
        ("experiment=inline env.id=Acrobot-v1", "experiment=inline env=acrobot"),
        (
            "experiment=short env.id=Acrobot-v1",
            "experiment=plain env=acrobot env.max_episode_steps=9",
        ),
    ],
)
def test_an_id_brings_its_own_recipe(shown, line, same_as):
    assert shown(line) == shown(same_as) is not None


def test_what_is_typed_beside_an_id_holds():
    env = settings_for("experiment=textbook env.id=Acrobot-v1 env.max_episode_steps=50").env
    assert (env.max_episode_steps, env.solved_at) == (50, None)
    assert settings_for("env=cartpole env.id=Pendulum-v1").net.name == "small"


@pytest.mark.parametrize("ids", ["env.id=", "hydra/launcher=basic env.id="])
def test_each_swept_id_brings_its_own_recipe(train, ids):
    train(f"-m {QUICK} {ids}CartPole-v1,MountainCar-v0,Pendulum-v1 output_dir=s")
    assert [(c["net"]["name"], c["gamma"]) for c in saved("s")] == [
        ("small", 0.99),
        ("medium", 0.99),
        ("medium", 0.97),
    ]


class Told(CartPoleEnv):
    """One step long, for the reward that $REWARD gives. It leaves a note in `folder`."""

    def __init__(self, folder):
        super().__init__()
        Path(folder, "note").write_text(os.environ["REWARD"])

    def step(self, action):
        return super().step(action)[0], float(os.environ["REWARD"]), True, False, {}


gym.register("Told-v0", Told)
TOLD = "updates=1 env.id=test_composition:Told-v0 +env.kwargs.folder=${hydra:runtime.output_dir} +hydra.job.env_set.REWARD=${lr}"


@pytest.mark.parametrize(
    "launch", ["lr=2", "-m lr=2,3 num_seeds=2", "-m lr=2,3 hydra/launcher=basic"]
)
def test_each_job_has_its_own_variables_and_directory(train, monkeypatch, launch):
    monkeypatch.setenv("REWARD", "0")
    for run in train(f"{TOLD} {launch} gamma=0.${{oc.env:REWARD}}"):
        folder = run.directory.parent if "-m" in launch else run.directory
        assert run.final_return == run.config["lr"] == float((folder / "note").read_text())
        assert run.config["gamma"] == run.config["lr"] / 10
    assert os.environ["REWARD"] == "0"


def test_the_same_holds_in_another_process():
    done = shell(
        f"-m {TOLD} --config-dir conf experiment=inline net=linear lr=2,3 plot=false hydra/launcher=joblib output_dir=s"
    )
    assert done.returncode == 0, done.stderr
    assert [(c["net"]["hidden"], c["env"]["solved_at"]) for c in saved("s")] == [([], None)] * 2
    assert json.loads(Path("s/lr_3/seed_0/summary.json").read_text())["final_return"] == 3


@pytest.mark.parametrize(
    ("line", "expected"),
    {
        "hydra.job.chdir=true": "${hydra:runtime.output_dir}",
        "-m experiment=plain,moves": "hydra.job.chdir",
        "-m experiment=plain,loud": "whole sweep",
        "hydra.output_subdir=.hydra": "config.yaml",
        "hydra.sweep.subdir=x": "names each run",
        "hydra.job.num=3": "no effect",
        "hydra.job={id:3}": "hydra.job.id",
        "hydra.runtime.output_dir=x": "no effect",
        "hydra.help.header=x": "no effect",
        "hydra.job.env_copy=[PGRUN_ABSENT]": "PGRUN_ABSENT",
        "hydra.sweep.dir=x": "output_dir",
        "-m hydra.run.dir=x": "output_dir",
        "-m hydra.mode=RUN": "contradicts",
        "+hydra.sweeper.params.lr=1": "Add -m",
        "-m +hydra.launcher.n_jobs=2": "n_jobs",
        "-m hydra.sweeper.max_batch_size=0": "1 or more",
        "-m lr=1,2 output_dir=${lr}": "one directory",
        "-m seed=0,1 +hydra.job.env_set.CUDA_VISIBLE_DEVICES=${seed}": "device=",
        "-m seed=0,1 num_seeds=2 +hydra.job.env_set.X=${seed}": "twice",
        "-m lr=1,2 gamma=${absent}": "absent",
        "output_dir=${absent}": "absent",
        "--resolve": "--cfg",
        "-m lr=1,2 --cfg job": "one job",
    }.items(),
)
def test_what_would_be_ignored_is_refused(refusal, line, expected):
    assert expected in refusal(f"--config-dir conf {QUICK} {line}")
    assert not list(Path().glob("outputs/*/*"))


def test_resolve(command):
    line = "--cfg hydra hydra.run.dir=${gamma} hydra/launcher=submitit_local"
    assert yaml.safe_load(command(line).output)["hydra"]["run"]["dir"] == "${gamma}"
    assert yaml.safe_load(command(f"{line} --resolve").output)["hydra"]["run"]["dir"] == "0.99"


class Logs(Callback):
    def on_job_start(self, config, **_):
        logging.getLogger("mine").info("start %g", config.lr)

    def on_job_end(self, config, job_return, **_):
        logging.getLogger("mine").info("%s %g", job_return.status.name, job_return.cfg.lr)


@pytest.mark.parametrize(
    ("launch", "expected"),
    [
        ("lr=1", "start 1,COMPLETED 1"),
        ("-m lr=1,2", "start 1,start 2,COMPLETED 1,COMPLETED 2"),
        ("-m lr=1,2 hydra.sweeper.max_batch_size=1", "start 1,COMPLETED 1,start 2,COMPLETED 2"),
    ],
)
def test_job_callbacks_logging_and_batches(train, monkeypatch, launch, expected):
    monkeypatch.setattr(logging.root, "handlers", [])
    monkeypatch.setattr(logging.root, "level", logging.root.level)
    callback = "+hydra.callbacks.logs._target_=test_composition.Logs"
    train(f"{QUICK} {launch} {callback} hydra/job_logging=default output_dir=s")
    lines = Path("s/pgrun.log").read_text().splitlines()
    assert ",".join(line.partition(" - ")[2] for line in lines if "[mine]" in line) == expected


def test_a_recipes_section_cannot_set_anything_else(refusal):
    assert "Move gamma to the top level" in refusal("gamma=0.5 +budget.gamma=0.9")


class Notes(Callback):
    def on_job_end(self, config, job_return, **_):
        facts = [config.hydra.runtime.choices.baseline, *job_return.overrides]
        Path(config.hydra.job.override_dirname).write_text(" ".join(facts))


@pytest.mark.parametrize("launcher", ["pgrun", "basic"])
def test_a_callback_is_told_of_its_own_job(train, launcher):
    callback = "+hydra.callbacks.notes._target_=test_composition.Notes"
    train(f"-m updates=1 baseline=none,value {callback} hydra/launcher={launcher}")
    told = Path("baseline=value,plot=false,updates=1").read_text()
    assert told == "value plot=false updates=1 baseline=value"
