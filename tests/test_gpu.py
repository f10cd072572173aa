"""The GPU path: without a card as far as that goes, and with one where marked."""

import contextlib
import ctypes
from pathlib import Path

import numpy as np
import pytest
import torch
from fake_gpu import GPU, FakeGpu
from helpers import BASELINES, CPU, collect, population_for, python, settings_for
from msgspec.structs import replace

from pgrun.store.checkpoint import read_checkpoint
from pgrun.store.run import Run
from pgrun.store.tables import read_table
from pgrun.sweep import devices
from pgrun.sweep.jobs import EnvCatalogue
from pgrun.sweep.planning import Piece, plan_pieces
from pgrun.sweep.worker import train_piece
from pgrun.system.processes import Cores

pytest.importorskip("numba_cuda", reason="numba-cuda has no build for this platform")
pytestmark = pytest.mark.usefixtures("one_thread")
needs_a_card = [pytest.mark.gpu, pytest.mark.skipif(not torch.cuda.is_available(), reason="no GPU")]
EITHER_GPU = pytest.mark.parametrize(
    "gpu", [FakeGpu, pytest.param(contextlib.nullcontext, marks=needs_a_card)]
)
ENVS = [
    "CartPole-v1",
    "Acrobot-v1",
    "Pendulum-v1",
    "MountainCar-v0",
    "MountainCarContinuous-v0",
    "pgrun/ShortCorridor-v0",
    "catch:Catch-v0",
    "toys:Aim-v0",
]


def compare_rollouts(env_id, device):
    from pgrun.kernels.randomness import TRAINING
    from pgrun.rollout.batches import schedule
    from pgrun.rollout.cuda import CudaRollout

    line = f"experiment=plain env=gym env.id={env_id} env.max_episode_steps=14 net.hidden=[5,3] normalize_observations=true episodes_per_update=3"
    on_cpu = population_for(line, seeds=[4, 5])
    on_cpu.policy.update_normaliser(collect(on_cpu))
    other = population_for(line, seeds=[4, 5], device=device)
    other.load_state(on_cpu.state())
    rollout = CudaRollout(other.policy, other.env)
    rollout._rows_per_episode = 2  # so that the log must grow
    ours = rollout.play(schedule(np.array([4, 5]), np.zeros(2, int), np.array([3, 3])), TRAINING)
    for name, expected in vars(collect(on_cpu)).items():
        torch.testing.assert_close(
            getattr(ours, name), expected, atol=1e-3, rtol=1e-3, check_device=False, msg=name
        )


def test_simulated_cuda_rollouts_equal_the_cpus():
    code = "import test_gpu as t, pgrun.rollout.cuda as c; c._THREADS_PER_BLOCK = 4\nfor env in t.ENVS[::2] + t.ENVS[-1:]: t.compare_rollouts(env, t.CPU); print(env)"
    assert len(python(code, {"NUMBA_ENABLE_CUDASIM": "1", "PYTHONWARNINGS": "ignore"}).split()) == 5


@pytest.mark.parametrize("env_id", [pytest.param(env_id, marks=needs_a_card) for env_id in ENVS])
def test_cuda_rollouts_equal_the_cpus(env_id):
    compare_rollouts(env_id, GPU)


@pytest.mark.parametrize("env_id", ENVS)
def test_the_kernel_compiles_for_compute_capability_9(env_id, monkeypatch):
    """The simulator accepts code that the compiler rejects."""
    from numba import cuda

    from pgrun.rollout.cuda import CudaRollout, play_kernel

    device = type("Device", (), {"compute_capability": (9, 0)})
    monkeypatch.setattr("numba.cuda.dispatcher.get_current_device", lambda: device)
    population = population_for(f"env=gym env.id={env_id}", seeds=[0, 1])
    arguments = CudaRollout(population.policy, population.env).arguments(np.zeros((2, 4), int), 0)
    on_host = torch.utils._pytree.tree_map_only(torch.Tensor, torch.Tensor.numpy, arguments)
    kernel = play_kernel(population.env.dynamics)
    ptx, _ = cuda.compile_ptx(kernel.py_func, tuple(map(kernel.typeof_pyval, on_host)), cc=(9, 0))
    assert ".target sm_90" in ptx and "atom.global.add" in ptx


def train_on(device, folder, line):
    runs = [
        Run(Path(folder, str(seed)), replace(settings_for(line), seed=seed))
        for seed in range(1 if "_target_" in line else 2)
    ]
    for run in runs:
        run.write_config()
    ended = train_piece(Piece(runs, device), Cores(), ctypes.c_bool(), lambda _: None)
    assert not ended.error, ended.trace
    return runs[-1].path


def assert_close_runs(first, second):
    for name in ("episodes.csv", "updates.csv"):
        torch.testing.assert_close(
            read_table(first / name),
            read_table(second / name),
            atol=2e-3,
            rtol=2e-3,
            equal_nan=True,
        )
    weights = [read_checkpoint(run).tensors["policy/network/parameters"] for run in (first, second)]
    np.testing.assert_allclose(*weights, atol=2e-4)


@EITHER_GPU
@pytest.mark.parametrize(
    "line",
    [
        *(f"baseline={name} returns=discounted_to_go critic.lr=1e-3" for name in BASELINES),
        "returns=total optimizer=sgd clip_grad_norm=1 entropy_bonus=0.1 eval_every=8",
        "env=pendulum env.max_episode_steps=20 baseline=value critic.gae_lambda=0.9 critic.bootstrap=true normalize_observations=true normalize_advantages=true steps_per_update=70",
        "env=gym env.id=Taxi-v4 env.action_mask=true env.max_episode_steps=9 optimizer=sgd",
        "update=per_step episodes_per_update=1",
        "net._target_=toys.NoisyNet",
    ],
)
def test_the_plain_torch_learner_equals_the_compiled_one(gpu, line):
    line = f"experiment=plain env.compiled=false updates=3 {line}"
    with gpu():
        on_gpu = train_on(GPU, "gpu", line)
    assert_close_runs(on_gpu, train_on(CPU, "cpu", line))


@EITHER_GPU
def test_a_checkpoint_moves_between_devices(gpu):
    line = "experiment=plain env.compiled=false baseline=value normalize_observations=true updates="
    train_on(CPU, "moved", f"{line}2")
    with gpu():
        train_on(GPU, "moved", f"{line}4")
    assert_close_runs(train_on(CPU, "moved", f"{line}6"), train_on(CPU, "stayed", f"{line}6"))


@pytest.mark.parametrize("seeds", [pytest.param(256, marks=needs_a_card)])
def test_the_gpu_follows_the_cpus_curve(train, seeds):
    curves = []
    for device in ("cpu", "cuda"):
        runs = train(f"experiment=textbook num_seeds={seeds} device={device}")
        returns = [read_table(run.directory / "episodes.csv")["episode_return"] for run in runs]
        curves.append(np.reshape(returns, (seeds, 10, 100)).mean((0, 2)))
    np.testing.assert_allclose(*curves, atol=8)


def test_auto_looks_for_a_gpu_only_when_the_job_is_large(monkeypatch):
    asked, settings = [], settings_for("experiment=textbook")
    monkeypatch.setattr(torch.cuda, "is_available", lambda: not asked.append(True))
    assert devices.choose_device(settings, True, 256, 898, 2) == CPU and not asked
    assert devices.choose_device(settings, True, 4096, 898, 2) == GPU
    assert devices.choose_device(settings, True, 4096, 898, 16) == CPU
    assert devices.choose_device(settings, False, 4096, 898, 2) == CPU
    assert devices.choose_device(settings, False, 1, 2_000_000, 2) == GPU


def test_a_job_too_large_for_the_card_trains_in_pieces(monkeypatch):
    monkeypatch.setattr(torch.cuda, "device_count", lambda: 1)
    runs = [
        Run(Path(str(seed)), replace(settings_for("experiment=textbook device=cuda"), seed=seed))
        for seed in range(1000)
    ]
    counts = []
    for free in (2**28, 2**36):
        monkeypatch.setattr(torch.cuda, "mem_get_info", lambda _, free=free: (free, free))
        pieces = plan_pieces(runs, EnvCatalogue(), cores=8)
        assert sorted(run.settings.seed for piece in pieces for run in piece.runs) == list(
            range(1000)
        )
        counts.append(len(pieces))
    assert counts[0] > 1 and counts[1] == 1
