"""Requeued studies, and the arguments with which a sweep joins a Ray cluster."""

import shutil
from pathlib import Path

import pytest
from helpers import assert_same_run
from omegaconf import OmegaConf

from pgrun.config.command import Command, parse_override
from pgrun.config.compose import Composer, own_hydra_state
from pgrun.runner import study
from pgrun.runner.launchers import Launcher

BEST = "optimization_results.yaml"
STUDY = (
    "-m experiment=textbook episodes=4 cores=1 plot=false output_dir=s "
    "hydra.sweeper.n_trials=3 hydra.sweeper.n_jobs=2"
)
TPE = "+tune=lr_gamma hydra.sweeper.sampler.n_startup_trials=2 hydra.sweeper.sampler.seed=null"
GRID = "hydra/sweeper=optuna hydra/sweeper/sampler=grid lr=0.01,0.02,0.03 gamma=0.8,0.9,0.99"
STORAGE = "hydra.sweeper.storage=sqlite:///study.db"


@pytest.mark.parametrize("sampler", [TPE, f"{GRID} {STORAGE}"], ids=["tpe", "stored grid"])
def test_a_study_continues_when_requeued_or_resumed(command, monkeypatch, sampler):
    line = f"{STUDY} {sampler}"
    command(line)
    for name in ("trial_002", BEST):
        shutil.move(f"s/{name}", name)
    shutil.copytree("s", "moved")

    assert "add --trust" in command("resume moved").output and not Path("moved/trial_002").exists()
    command("resume moved --trust")
    monkeypatch.setenv("SLURM_RESTART_COUNT", "1")
    command(line)
    for root in map(Path, ("s", "moved")):
        assert_same_run(root / "trial_002/seed_0", "trial_002/seed_0")
        assert (root / BEST).read_text() == Path(BEST).read_text()
        assert len(list(root.glob("trial_000/seed_0/events*"))) == 1  # not trained again


def test_a_named_study_in_a_database_is_not_continued(command, refusal, monkeypatch):
    line = f"{STUDY} {TPE} {STORAGE} hydra.sweeper.study_name=mine"
    command(line)
    Path("s", BEST).unlink()
    stored = Path("study.db").read_bytes()

    monkeypatch.setenv("SLURM_RESTART_COUNT", "1")
    assert "Choose another output_dir" in refusal(line)
    output = command("resume s --trust").output
    assert "only the trials that have started" in output
    assert Path("study.db").read_bytes() == stored


@pytest.mark.parametrize("form", ["hydra.sweeper.storage={}", "hydra.sweeper={{storage:'{}'}}"])
def test_the_password_of_a_database_is_not_saved(form):
    typed = ["+tune=lr_gamma", form.format("mysql://me:secret@localhost/studies")]
    with own_hydra_state():
        composer = Composer(Command(list(map(parse_override, typed)), is_sweep=True))
        assert study.saved_command(composer) is None


@pytest.mark.parametrize("chosen", [{}, {"object_store_memory": 5}])
def test_ray_is_given_no_size_but_the_users(chosen):
    with own_hydra_state():
        config = (composer := Composer(Command(is_sweep=True))).config
        launcher = {"_target_": "plugin.RayLauncher", "ray": {"init": chosen}}
        OmegaConf.update(config, "hydra.launcher", launcher, merge=False, force_add=True)
        Launcher(composer, Path("sweep").absolute())
        init = OmegaConf.create(OmegaConf.to_container(config.hydra.launcher.ray.init))
    init.setdefault("object_store_memory", 1000)  # as the launcher does before ray.init(**init)
    assert init == {"include_dashboard": False, "object_store_memory": None} | chosen
