"""Users' own classes: their state in checkpoints, and edits to their source."""

import collections
import enum
import random
import threading
from pathlib import Path

import numpy as np
import pytest
import torch
from helpers import assert_same_run, csv_rows, python, shell, summary
from hypothesis import given
from hypothesis import strategies as st
from hypothesis.extra import numpy as arrays
from torch import nn

from pgrun.plugins.packing import pack, unpack

OWN = "experiment=plain cores=1 baseline._target_=test_users_code."


class Average:
    value = 0.0


Phase = enum.IntEnum("Phase", "EARLY LATE")
Sample = collections.namedtuple("Sample", "size")


class Hoarder:
    def __init__(self, observation_size):
        self.number, self.late, self.lines = np.float32(0), None, [nn.Linear(1, 1)]
        self.recent, self.counts = collections.deque(maxlen=3), collections.defaultdict(int)
        self.rng, self.average, self.squash = np.random.default_rng(0), Average(), torch.tanh
        self.phase, self.nested, self.noise = Phase.EARLY, {}, torch.Generator().manual_seed(0)
        self.optimiser = torch.optim.Adam(self.lines[0].parameters(), lr=0.1)
        self.schedule = torch.optim.lr_scheduler.StepLR(self.optimiser, 2, 0.5)

    def predict(self, steps):
        noise = self.rng.random() + np.random.random() + random.random()
        kept = (
            self.number
            + sum(s.size for s in self.recent)
            + self.phase
            + torch.rand(1, generator=self.noise).item()
            + self.counts[0]
            + self.average.value
        )
        line = self.lines[0](self.squash(steps.t[:, None] / 9))[:, 0]
        return line + float(noise + kept) + (0 if self.late is None else self.late)

    def fit(self, steps, returns):
        self.optimiser.zero_grad()
        (self.predict(steps) - returns).square().mean().backward()
        self.optimiser.step()
        self.schedule.step()
        self.number, self.late = returns.numpy().mean(), returns.std()
        self.recent.append(Sample(len(returns) / 100))
        self.nested.setdefault("sums", collections.defaultdict(float))[self.counts[0]] += 1
        self.phase = Phase.LATE
        self.counts[0] += 1
        self.average.value += 0.5


class LateBuffer(nn.Module):
    def __init__(self, observation_size):
        super().__init__()
        self._fits = 0

    def predict(self, steps):
        return steps.rewards * (getattr(self, "mean", 0) + self._fits)

    def fit(self, steps, returns):
        self.register_buffer("mean", returns.mean())
        self._fits += 1


class Locked:
    def __init__(self, observation_size):
        self.lock, self.fits = threading.Lock(), 0

    def predict(self, steps):
        return steps.rewards * self.fits

    def fit(self, steps, returns):
        self.fits += 1


class Explicit(Locked):
    def state_dict(self):
        return {"negated": -self.fits}

    def load_state_dict(self, state):
        self.fits = -state["negated"]


@pytest.mark.parametrize("name", ["Hoarder", "LateBuffer", "Explicit"])
def test_a_resumed_baseline_equals_an_unbroken_one(train, command, name):
    train(f"{OWN}{name} updates=3 output_dir=part")
    errors = command("resume part updates=7 --trust").errors
    assert "cannot hold" not in errors
    assert_same_run("part", train(f"{OWN}{name} updates=7")[0].directory, budget_differs=True)


def test_state_that_cannot_be_saved_is_named_before_training(train, capsys, monkeypatch):
    said = []
    monkeypatch.setattr(
        Locked, "predict", lambda _, steps: said.append(capsys.readouterr().err) or steps.t
    )
    assert train(f"{OWN}Locked updates=1")[0].status == "finished" and "Locked.lock" in said[0]


plain = (
    st.none() | st.booleans() | st.integers() | st.floats(allow_nan=False) | st.text() | st.binary()
)


@given(
    st.recursive(
        plain | st.frozensets(st.integers(0, 7)) | arrays.arrays(arrays.scalar_dtypes(), arrays.array_shapes(min_dims=0, min_side=0)),
        lambda inner: st.lists(inner) | st.tuples(inner, inner) | st.dictionaries(plain | st.tuples(plain), inner),
        max_leaves=8,
    )
)  # fmt: skip
def test_packed_values_come_back_as_they_were(value):
    assert repr(unpack(pack(value))) == repr(value)


@pytest.mark.parametrize(
    "tensor", [torch.ones(2, 3).T.bfloat16(), torch.tensor(True), torch.ones(0, 2)]
)
def test_packed_tensors_come_back_as_they_were(tensor):
    torch.testing.assert_close(unpack(pack(tensor)), tensor)


class KeepsHidden(nn.Module):
    def __init__(self, observation_shape, num_outputs):
        super().__init__()
        self.head, self.previous = nn.Linear(observation_shape[0], num_outputs), 0

    def forward(self, observations):
        outputs = self.head(observations) + self.previous
        self.previous = 0.5 * outputs.detach().mean(0)
        return outputs


@pytest.mark.parametrize("compiled", ["true", "false"])
def test_a_network_with_a_memory_is_refused(train, compiled):
    (run,) = train(f"net._target_=test_users_code.KeepsHidden env.compiled={compiled} cores=1")
    assert (run.status, run.episodes) == ("failed", 0) and "different outputs" in run.error


def test_edited_code_is_another_experiment(command):
    def edit(price, comment=""):
        Path("prices.py").write_text(f"PRICE = {price}{comment}\n")

    Path("shop.py").write_text(
        "from everyday import Base\nfrom prices import PRICE\n"
        "class Shop(Base):\n    def reward(self, action):\n        return PRICE\n"
    )
    line = "experiment=plain env=gym env.id=shop:Shop episodes=8 plot=false output_dir=runs/"
    for name, change in {"a": (1,), "same": (1, "  # a remark"), "b": (20,)}.items():
        edit(*change)
        assert shell(line + name).returncode == 0
    assert summary("runs/a")["sources"] == summary("runs/same")["sources"]
    command("report runs")
    rows = csv_rows("runs/report/results.csv")
    assert sorted(float(row["iqm"]) for row in rows) == [3, 60] and "code.prices" in rows[0]

    assert "code of prices has changed" in shell("resume runs/a episodes=16 --trust").stderr
    assert summary("runs/a")["source_changes"] == ["prices changed after episode 8"]
    assert summary("runs/a")["sources"]["prices"].endswith(
        f">{summary('runs/b')['sources']['prices']}"
    )


def test_a_damaged_or_full_cache_costs_only_a_compilation():
    resource = pytest.importorskip("resource")
    Path("rules.py").write_text("def pay(x):\n    return x + 1\n")
    code = "import rules; from pgrun.kernels.link import kernel; f = kernel(rules.pay); print(f(1), len(f.stats.cache_hits))"
    full = f"import resource; resource.setrlimit({resource.RLIMIT_FSIZE}, (9, 9)); {code}"
    cache = {"NUMBA_CACHE_DIR": str(Path("cache").absolute()), "PYTHONDONTWRITEBYTECODE": "1"}
    assert python(full, cache) == python(code, cache) == "2 0\n"
    for pattern in ("*.nbc", "*.nbi"):
        next(Path("cache").rglob(pattern)).write_bytes(b"")
        assert python(code, cache) == "2 0\n"
    assert python(code, cache) == "2 1\n"


class NamesItsLoss:
    def __init__(self, observation_size):
        pass

    def predict(self, steps):
        return steps.returns * 0

    def fit(self, steps, returns):
        return {"loss": 123.0, "kl": 4.0}


def test_a_baselines_metric_never_replaces_one_of_pgruns(train):
    (own,), (plain,) = train(f"{OWN}NamesItsLoss updates=2"), train("experiment=plain updates=2")
    assert own.update_log["train/loss"].tolist() == plain.update_log["train/loss"].tolist()
    assert {*own.update_log["train/baseline_loss"], *own.update_log["train/kl"]} == {123, 4}
