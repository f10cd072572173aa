"""The GPU path: without a card as far as that goes, and with one where marked."""

import contextlib
import ctypes
from pathlib import Path

import numpy as np
import pytest
import torch
from fake_gpu import FakeGpu
from helpers import BASELINES, settings_for
from msgspec.structs import replace

from pgrun.runner.execute import train_population
from pgrun.runner.populations import Population
from pgrun.store.checkpoint import read_checkpoint
from pgrun.store.run import Run
from pgrun.store.tables import read_table
from pgrun.system.processes import Cores

CPU, GPU = "cpu", "cuda:0"
pytestmark = pytest.mark.usefixtures("one_thread")
needs_a_card = [pytest.mark.gpu, pytest.mark.skipif(not torch.cuda.is_available(), reason="no GPU")]
EITHER_GPU = pytest.mark.parametrize(
    "gpu", [FakeGpu, pytest.param(contextlib.nullcontext, marks=needs_a_card)]
)


def train_on(device, folder, line):
    runs = [
        Run(Path(folder, str(seed)), replace(settings_for(line), seed=seed))
        for seed in range(1 if "_target_" in line or "net=" in line else 2)
    ]
    for run in runs:
        run.write()
    failure = train_population(ctypes.c_bool(), Population(runs, device), Cores(), lambda _: None)
    assert not failure, failure.trace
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
        "env=pendulum env.max_episode_steps=20 baseline=value critic.lr=1e-3 critic.gae_lambda=0.9 critic.bootstrap=true normalize_observations=true normalize_advantages=true steps_per_update=70",
        "env=gym env.id=Taxi-v4 env.action_mask=true env.max_episode_steps=9 optimizer=sgd",
        "update=per_step episodes_per_update=1",
        "update=per_step episodes_per_update=1 baseline=value critic.gradient_steps=2 critic.lr=1e-3",
        "env.compiled=false baseline=value critic.lr=1e-3",
        "update=natural natural.cg_steps=3 env=pendulum env.max_episode_steps=20",
        "update=clipped clipped.epochs=2 clipped.minibatches=2 shared_start=true group_size=4 weights._target_=ideas.Grpo loss._target_=ideas.LogitPenalty",
        "net._target_=toys.NoisyNet",
        "net=gru net.hidden=[6] baseline=value critic.lr=1e-3 optimizer=sgd env.compiled=false",
        "net=conv net.hidden=[8] env=gym env.id=catch:Catch-v0 baseline=value critic.optimizer=sgd optimizer=sgd",
        "net._target_=toys.NoisyNet env.compiled=false",
        "env=pendulum env.max_episode_steps=20 baseline._target_=ideas.TimeBaseline loss._target_=ideas.LogitPenalty",
    ],
)
def test_the_gpu_learns_as_the_compiled_network_does(gpu, line):
    line = f"experiment=plain updates=3 {line}"
    with gpu():
        on_gpu = train_on(GPU, "gpu", line)
    assert_close_runs(on_gpu, train_on(CPU, "cpu", line))


@EITHER_GPU
def test_a_checkpoint_moves_between_devices(gpu):
    line = "experiment=plain baseline=value normalize_observations=true updates="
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


def test_the_pretend_gpu_notices_a_module_that_stayed_behind():
    with FakeGpu(), pytest.raises(AssertionError, match="mixed devices"):
        torch.nn.Linear(2, 2)(torch.zeros(1, 2, device=GPU))


class Everyday:
    """A baseline with modules in a list, Adagrad, new tensors, and one that it keeps on the host."""

    def __init__(self, observation_size):
        self.layers = [torch.nn.Linear(observation_size, 1)]
        for parameter in self.layers[0].parameters():
            torch.nn.init.zeros_(parameter)
        self.optimiser = torch.optim.Adagrad(self.layers[0].parameters())
        self.on_host = torch.zeros(1).cpu()

    def predict(self, steps):
        return self.layers[0](steps.observations)[:, 0] + torch.zeros(len(steps.t))

    def fit(self, steps, returns):
        self.optimiser.zero_grad()
        (self.predict(steps) - returns).square().mean().backward()
        self.optimiser.step()
        self.on_host += returns[:1].cpu()


@EITHER_GPU
def test_an_everyday_class_trains_and_resumes_on_the_gpu(gpu):
    line = "experiment=plain baseline._target_=test_gpu.Everyday updates="
    with gpu():
        train_on(GPU, "gpu", f"{line}2")
        on_gpu = train_on(GPU, "gpu", f"{line}4")
    assert_close_runs(on_gpu, train_on(CPU, "cpu", f"{line}4"))


def test_a_small_critic_sends_nothing_to_the_gpu():
    copies = []
    for baseline in ("none", "value critic.gradient_steps=20"):
        with FakeGpu() as gpu:
            train_on(GPU, baseline[:4], f"experiment=plain updates=1 baseline={baseline}")
        copies.append(gpu.copies)
    assert copies[0] == copies[1] > 0
