"""Sweeps: Hydra's syntax, our plugin, other launchers, and failures."""

import sys
from pathlib import Path

import pytest
import yaml
from helpers import assert_same_run, csv_rows, posix_only, settings_for, shell, summary
from hypothesis import given
from hypothesis import strategies as st

from pgrun.config.command import Command, parse_override
from pgrun.config.compose import Composer, own_hydra_state
from pgrun.envs.catalogue import EnvCatalogue
from pgrun.kernels.randomness import TRAINING, derived_seed
from pgrun.runner.launchers import Launcher
from pgrun.runner.populations import populations_of
from pgrun.store.run import Run
from pgrun.text import safe_name

SMALL = "-m experiment=plain episodes=16 lr=0.01,0.02 num_seeds=2 plot=false"


def test_lists_ranges_globs_and_seeds(train):
    runs = train(
        "-m episodes=8 baseline=glob(l*) gamma=range(0.5,1,0.25) seed=0,5 num_seeds=2 output_dir=s"
    )
    names = {run.directory.relative_to(Path("s").absolute()).as_posix() for run in runs}
    assert names == {
        f"baseline_{b},gamma_{g}/seed_{s}"
        for b in ("leave_one_out", "linear")
        for g in (0.5, 0.75)
        for s in (0, 1, 5, 6)
    }
    saved = yaml.safe_load(Path("s/baseline_linear,gamma_0.75/seed_6/config.yaml").read_text())
    assert (saved["gamma"], saved["seed"], saved["env"]["max_episode_steps"]) == (0.75, 6, 500)
    assert len(Path("s/results.csv").read_text().splitlines()) == 5


@given(st.lists(st.text(max_size=200), min_size=2, max_size=2, unique=True))
def test_any_value_makes_one_safe_distinct_name(values):
    names = [safe_name([("key", value)]) for value in values]
    assert names[0] != names[1]
    assert not set("".join(names)) & set("=/\\:*?\0 ") and len(names[0].encode()) < 140


def test_runs_that_differ_only_in_numbers_share_populations():
    lines = [
        f"gamma={g} lr={lr} episodes={n} baseline={b}"
        for g, lr, n in [(0.9, 0.1, 8), (1, 0.2, 16)]
        for b in ("none", "value")
    ]
    runs = [Run(Path(line, str(copy)), settings_for(line)) for line in lines for copy in range(150)]
    populations = populations_of(runs, EnvCatalogue(), cores=2)
    assert sorted(run.path for one in populations for run in one.runs) == sorted(
        r.path for r in runs
    )
    assert len(populations) % 2 == 0 and max(len(one.runs) for one in populations) <= 128
    for one in populations:
        assert len({run.settings.baseline.name for run in one.runs}) == 1
        assert {run.settings.gamma for run in one.runs} == {0.9, 1}


def test_a_diverged_run_fails_alone(command, train):
    line = "experiment=plain env=pendulum optimizer=sgd baseline=linear episodes=40 plot=false"
    output, errors = command(f"-m {line} lr=1e-6,1e20,1e30 cores=1 output_dir=s", status=1)
    assert errors.count("FAILED") == 2 and "diverged" in errors
    assert [row["failed"] for row in csv_rows("s/results.csv")] == [
        "0",
        "1",
        "1",
    ]
    assert "ranked by" in output
    assert_same_run("s/lr_1e-06/seed_0", train(f"{line} lr=1e-6")[0].directory)


@pytest.mark.parametrize(
    ("fault", "expected"), [("exception", "the toy broke"), ("crash", "process died")]
)
def test_a_crashed_run_fails_alone(train, fault, expected):
    if fault == "crash" and sys.platform != "linux":
        pytest.skip("pgrun.train starts no workers here, so the crash would end pytest")
    line, bad_reset = (
        "env=gym env.id=toys:Counter-v0 episodes=32 cores=2",
        derived_seed(2, TRAINING, 20) >> 33,
    )
    runs = train(f"{line} num_seeds=6 +env.kwargs.fault={fault} +env.kwargs.only_seed={bad_reset}")
    assert [run.status for run in runs] == ["finished"] * 2 + ["failed"] + ["finished"] * 3
    assert expected in runs[2].error
    assert_same_run(runs[4].directory, train(f"{line} seed=4")[0].directory)


@pytest.mark.parametrize("launcher", ["joblib", pytest.param("submitit_local", marks=posix_only)])
def test_other_launchers_give_the_same_runs_and_can_resume(train, launcher):
    done = shell(f"{SMALL} episodes=8 output_dir=theirs hydra/launcher={launcher}")
    assert done.returncode == 0 and "ranked by" in done.stdout, done.stderr
    assert shell(f"resume theirs episodes=16 hydra/launcher={launcher}").returncode == 0
    for run in train(f"{SMALL} output_dir=ours"):
        assert_same_run(
            run.directory, Path("theirs", *run.directory.parts[-2:]), budget_differs=True
        )


def test_another_launcher_lists_every_failure():
    done = shell(
        "-m env=pendulum optimizer=sgd lr=1e30,1e-6,1e29 updates=3 plot=false hydra/launcher=basic output_dir=s"
    )
    assert done.returncode == 1 and done.stderr.count("FAILED") == 2
    assert summary("s/lr_1e-06/seed_0")["status"] == "finished" and Path("s/results.csv").exists()


@pytest.mark.parametrize(
    ("typed", "expected"), [([], 100), (["hydra.launcher.max_num_timeout=0"], 0)]
)
def test_slurm_requeues_at_the_time_limit_unless_told_not_to(typed, expected):
    overrides = list(map(parse_override, ["hydra/launcher=submitit_slurm", *typed]))
    with own_hydra_state():
        Launcher(composer := Composer(Command(overrides, is_sweep=True)), Path("/sweep"))
        assert composer.config.hydra.launcher.max_num_timeout == expected


def test_optuna_maximises_and_survives_a_diverged_trial():
    Path("tune").mkdir()
    Path("tune/mine.yaml").write_text("defaults:\n  - override /hydra/sweeper: optuna\n")
    line = "-m --config-dir . +tune=mine experiment=plain env=gym env.id=toys:Aim-v0 optimizer=sgd episodes=200 num_seeds=2"
    study = "hydra.sweeper.n_trials=8 hydra.sweeper.n_jobs=8 hydra.sweeper.sampler.seed=0 hydra.sweeper.storage=sqlite:///study.db"
    done = shell(f"{line} {study} lr=choice(1e-6,0.01,1e30) plot=false output_dir=s")
    assert done.returncode == 1 and "FAILED" in done.stderr and "Training 16 runs" in done.stdout
    assert yaml.safe_load(Path("s/optimization_results.yaml").read_text())["best_params"] == {
        "lr": 0.01
    }


def test_the_ready_tuning_config():
    done = shell(
        "-m +tune=lr_gamma episodes=8 hydra.sweeper.n_trials=3 hydra.sweeper.n_jobs=2 output_dir=s"
    )
    assert done.returncode == 0, done.stderr
    assert len(list(Path("s").glob("trial_00[012]/seed_0/summary.json"))) == 3


def test_a_study_may_type_a_setting_that_only_some_trials_use(train):
    study = "hydra/sweeper=optuna hydra/sweeper/sampler=grid hydra.sweeper.n_jobs=1"
    assert len(train(f"-m {study} episodes=8 net.hidden=[8],[] net.activation=tanh")) == 2
