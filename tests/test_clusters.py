"""Requeued studies, and the arguments with which a sweep joins a Ray cluster."""

import shutil
from pathlib import Path

import pytest
from helpers import assert_same_run
from hydra.types import RunMode
from omegaconf import OmegaConf

from pgrun.cli.compose import Composer, own_hydra_state
from pgrun.cli.launchers import prepare_launch

BEST = "optimization_results.yaml"


def test_a_study_continues_when_requeued_or_resumed(command, monkeypatch):
    line = (
        "-m +tune=lr_gamma experiment=textbook episodes=4 cores=1 plot=false output_dir=s "
        "hydra.sweeper.n_trials=3 hydra.sweeper.n_jobs=2 hydra.sweeper.sampler.n_startup_trials=2 "
        "hydra.sweeper.sampler.seed=null"
    )
    assert command(line)[0] == 0
    for name in ("trial_002", BEST):
        shutil.move(f"s/{name}", name)
    shutil.copytree("s", "moved")

    assert "add --trust" in command("resume moved")[1] and not Path("moved/trial_002").exists()
    assert command("resume moved --trust")[0] == 0
    monkeypatch.setenv("SLURM_RESTART_COUNT", "1")
    assert command(line)[0] == 0
    for root in map(Path, ("s", "moved")):
        assert_same_run(root / "trial_002/seed_0", "trial_002/seed_0")
        assert (root / BEST).read_text() == Path(BEST).read_text()
        assert len(list(root.glob("trial_000/seed_0/events*"))) == 1  # not trained again


@pytest.mark.parametrize(
    ("address", "variable", "size"),
    [("auto", "", None), (None, "auto", None), (None, "", 1000), ("local", "auto", 1000)],
)
def test_only_a_new_ray_cluster_is_given_a_size(monkeypatch, address, variable, size):
    monkeypatch.setenv("RAY_ADDRESS", variable)
    with own_hydra_state():
        composer = Composer()
        config = composer.compose([], RunMode.MULTIRUN)
        launcher = {"_target_": "plugin.RayLauncher", "ray": {"init": {"address": address}}}
        OmegaConf.update(config, "hydra.launcher", launcher, merge=False, force_add=True)
        prepare_launch(composer, config, [], Path("sweep").absolute())
        init = OmegaConf.create(OmegaConf.to_container(config.hydra.launcher.ray.init))
    init.setdefault("object_store_memory", 1000)  # as the launcher does before ray.init(**init)
    assert init == {"address": address, "include_dashboard": False, "object_store_memory": size}
