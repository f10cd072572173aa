"""Requeued studies, and the arguments with which a sweep joins a Ray cluster."""

import shutil
from pathlib import Path

import pytest
from helpers import assert_same_run
from hydra.types import RunMode
from omegaconf import OmegaConf

from pgrun.cli.compose import Composer, own_hydra_state
from pgrun.cli.launchers import prepare_launch


@pytest.mark.parametrize("seed", ["0", "null"])
def test_a_requeued_study_continues(command, monkeypatch, seed):
    line = (
        "-m +tune=lr_gamma experiment=textbook episodes=4 cores=1 plot=false output_dir=s "
        "hydra.sweeper.n_trials=4 hydra.sweeper.n_jobs=2 hydra.sweeper.sampler.n_startup_trials=2 "
        f"hydra.sweeper.sampler.seed={seed}"
    )
    assert command(line)[0] == 0
    best = Path("s/optimization_results.yaml")
    for name in ("trial_002", "trial_003", best.name):
        shutil.move(f"s/{name}", name)
    monkeypatch.setenv("SLURM_RESTART_COUNT", "1")
    status, _, errors = command(line)
    assert status == 0, errors
    assert_same_run("s/trial_003/seed_0", "trial_003/seed_0")
    assert best.read_text() == Path(best.name).read_text()
    assert len(list(Path("s/trial_000/seed_0").glob("events*"))) == 1  # not trained again
    assert "already holds" in command(f"{line} baseline=linear")[2]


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
