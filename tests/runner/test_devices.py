"""Which device a job gets, with gpus that are only pretended."""

import contextlib
import sys
from pathlib import Path
from unittest import mock

import pytest
import torch
from helpers import settings_for
from msgspec.structs import replace

from pgrun.envs.catalogue import EnvCatalogue
from pgrun.messages import UsageError
from pgrun.plugins.generators import globals_preserved, seed_globals
from pgrun.runner import gpus
from pgrun.runner.populations import Population, populations_of
from pgrun.store.run import Run
from pgrun.system.pool import Pool
from pgrun.system.processes import Cores

SCREENS = "env=gym env.id=test_images:Spot +env.kwargs.shape=[84,84,3] net=conv"
BROKEN = gpus.Gpus({}, {"cuda:0": "torch 2 cannot use cuda:0: no kernel image"})


@pytest.fixture
def with_cards(monkeypatch):
    def pretend(found):
        monkeypatch.setattr(gpus, "has_driver", lambda: True)
        monkeypatch.setattr(gpus, "find_gpus", finder := mock.Mock(return_value=found))
        return finder

    return pretend


def working(count, free=2**36):
    return gpus.Gpus({f"cuda:{index}": free for index in range(count)}, {})


def runs_of(line, count=1):
    return [Run(Path(str(seed)), replace(settings_for(line), seed=seed)) for seed in range(count)]


def plan(line, count=1):
    return populations_of(runs_of(line, count), EnvCatalogue(), cores=8)


@pytest.mark.parametrize(
    ("line", "expected"),
    [
        ("experiment=textbook", "cpu"),
        ("net._target_=toys.NoisyNet", "cpu"),
        ("net=gru", "cpu"),
        ("net.hidden=[2048,2048] loss._target_=ideas.LogitPenalty", "cpu"),
        ("net.hidden=[2048,2048]", "cuda:0"),
        (f"{SCREENS} net.hidden=[16]", "cuda:0"),  # few parameters, but each is used many times
    ],
)
def test_auto_tries_a_card_only_for_a_large_network(with_cards, line, expected):
    finder = with_cards(working(1))
    assert plan(line)[0].device == expected and finder.called == (expected != "cpu")


def test_auto_takes_cards_only_if_each_run_gets_one(with_cards):
    with_cards(working(2))
    assert [one.device for one in plan(SCREENS, 2)] == ["cuda:0", "cuda:1"]
    assert {one.device for one in plan(SCREENS, 16)} == {"cpu"}


def test_a_torch_job_is_never_forked_with_a_card_in_sight(monkeypatch):
    monkeypatch.setattr(torch.cuda, "is_available", lambda: True)
    command = Cores(2, "fork", may_spawn=True)
    assert command.for_training("cpu", uses_torch=True).start_method == "spawn"
    assert command.for_training("cpu", uses_torch=False).start_method == "fork"


class Asserts:
    """After a device-side assert, nothing more works in that process."""

    is_spoiled = False

    def __call__(self, steps):
        with contextlib.suppress(FileNotFoundError):  # so only the first run to come here
            Path("fault").unlink()
            Asserts.is_spoiled = True
        if Asserts.is_spoiled:
            raise torch.AcceleratorError("device-side assert triggered")
        return 0.0


@pytest.mark.skipif(sys.platform != "linux" or torch.cuda.is_available(), reason="needs fork")
def test_a_device_side_assert_fails_one_run_alone(train):
    Path("fault").touch()
    runs = train(
        "experiment=plain updates=1 num_seeds=5 cores=2 loss._target_=test_devices.Asserts"
    )
    assert sorted(run.status for run in runs) == ["failed"] + ["finished"] * 4


def test_runs_are_spread_over_the_cards(with_cards):
    with_cards(working(3))
    assert [one.device[-1] for one in plan(f"{SCREENS} device=cuda", 6)] == [*"012012"]
    assert [len(one.runs) for one in plan("device=cuda", 9)] == [3, 3, 3]
    assert {one.device for one in plan("device=cuda:1", 9)} == {"cuda:1"}
    with pytest.raises(UsageError, match="cuda:0, cuda:1, cuda:2"):
        plan("device=cuda:3")


def test_a_job_too_large_for_the_card_trains_in_parts(with_cards):
    for free, is_split in ((2**28, True), (2**36, False)):
        with_cards(working(1, free))
        populations = plan("experiment=textbook device=cuda", 1000)
        assert sorted(run.settings.seed for one in populations for run in one.runs) == [
            *range(1000)
        ]
        assert (len(populations) > 1) == is_split


def test_a_broken_card_stops_cuda_but_not_auto(with_cards, refusal, command):
    with_cards(BROKEN)
    assert "no kernel image. Use device=cpu." in refusal("device=cuda")
    output, errors = command("-m net.hidden=[1024,1024],[1025,1024] episodes=1 plot=false")
    assert "on cpu" in output and errors.count("Training on the CPU, since") == 1


def test_each_card_is_tried_with_real_work(monkeypatch):
    def ones(*shape, device):
        if device == "cuda:0":
            raise RuntimeError("CUDA error: no kernel image is available.\nMore advice")
        return torch.zeros(shape)

    monkeypatch.setattr(torch, "ones", ones)
    monkeypatch.setattr(torch.cuda, "device_count", lambda: 3)
    monkeypatch.setattr(
        torch.cuda, "mem_get_info", lambda device: (2**30 if device == "cuda:1" else 50 * 2**20, 0)
    )
    found = gpus.try_gpus()
    assert found.free_bytes == {"cuda:1": 2**30} and found.problems["cuda:0"].endswith(
        "is available"
    )
    assert "only 50 MB free" in found.problems["cuda:2"]


def test_a_trial_that_crashes_is_a_problem_not_a_crash(monkeypatch):
    Path("crash.py").write_text("raise SystemExit(3)")
    monkeypatch.setattr(gpus, "__file__", "crash.py")
    assert "crashed" in gpus.find_gpus.__wrapped__().problems["cuda"]


def test_cpu_jobs_start_beside_gpu_jobs_and_each_card_takes_one():
    devices = ["cuda:0", "cuda:0", "cuda:1", "cpu", "cpu", "cpu"]
    populations, busy = [Population(runs_of("experiment=plain"), device) for device in devices], []
    pool = Pool(None, None, populations, Cores(4, "fork", may_spawn=True))
    while population := pool._next_task(busy):
        busy.append(population)
    started = [(one.device, pool._starter(one).start_method) for one in busy]
    assert started == [("cuda:0", "spawn"), ("cuda:1", "spawn"), ("cpu", "fork"), ("cpu", "fork")]


def test_the_gpus_generators_are_seeded_and_put_back(monkeypatch):
    monkeypatch.setattr(sys.modules["torch"], "cuda", cuda := mock.Mock())
    with globals_preserved():
        seed_globals(7)
    cuda.manual_seed_all.assert_called_once_with(7)
    cuda.set_rng_state_all.assert_called_once_with(cuda.get_rng_state_all())


@pytest.mark.gpu
@pytest.mark.skipif(not torch.cuda.is_available(), reason="no GPU")
def test_draws_on_a_card_repeat():
    draws = []
    for key in (1, 1, 2):
        seed_globals(key, is_setup=True)
        draws.append(torch.rand((), device="cuda").item())
    assert draws[0] == draws[1] != draws[2]


class Wide(torch.nn.Sequential):
    def __init__(self, observation_shape, num_outputs):
        sizes = [(observation_shape[0], 1100), (1100, 1100), (1100, num_outputs)]
        super().__init__(*(torch.nn.Linear(*size) for size in sizes))


def test_auto_keeps_a_users_large_network_on_the_cpu(with_cards):
    with_cards(working(1))
    assert plan("net._target_=test_devices.Wide")[0].device == "cpu"
