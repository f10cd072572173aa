import csv
import functools
import json
import os
import subprocess
import sys
import time
from fractions import Fraction
from pathlib import Path

import numpy as np
import pytest
import torch
from msgspec.structs import replace

from pgrun.config.command import Command, parse_override
from pgrun.config.compose import Composer, own_hydra_state
from pgrun.config.schema import parse_settings
from pgrun.store.checkpoint import read_checkpoint
from pgrun.system.processes import Cores
from pgrun.training.learner import Learner

ROOT = Path(__file__).parents[1]
# Settings name classes in the examples and in the tests' own files.
IMPORTABLE = [str(ROOT / "examples"), *sorted({str(p.parent) for p in ROOT.glob("tests/**/*.py")})]
PGRUN = str(Path(sys.executable).with_name("pgrun"))
NETWORKS = ["net.compiled=true", "net.compiled=false"]
BASELINES = ["none", "mean", "leave_one_out", "running", "linear", "value"]
posix_only = pytest.mark.skipif(os.name == "nt", reason="needs POSIX signals, fork or limits")


@functools.cache
def settings_for(line):
    """As composed: a null is not yet what the environment registers."""
    overrides = list(map(parse_override, line.split()))
    with own_hydra_state():
        settings = parse_settings(Composer(Command(overrides)).job(overrides, 0, Path()).tree)
    is_auto = settings.net.name == "auto"
    return replace(settings, net=replace(settings.net, name="medium")) if is_auto else settings


def learner_for(line, seeds=(0,), device="cpu"):
    return Learner([replace(settings_for(line), seed=seed) for seed in seeds], device, Cores())


def objective_of(learner, batch):
    estimator = learner.estimator
    return estimator.objective(learner.policy, batch, estimator.estimate(batch))


def gradient_of(learner, batch, just_acted=True):
    """g, as a tensor [runs, parameters] in torch's order."""
    objective = objective_of(learner, batch)
    gradient = objective.gradient(batch.outputs if just_acted else objective.outputs())
    return torch.tensor(gradient[:, learner.policy.network.columns]).double()


def scores_of(learner, batch):
    """Each step's log-probability and entropy, as learning sees them."""
    objective = objective_of(learner, batch)
    objective.slopes(objective.outputs())
    return torch.tensor(objective.terms.log_probs), torch.tensor(objective.terms.entropy)


def set_parameters(learner, values):
    learner.policy.network.load_state({"network/parameters": np.asarray(values)})


def environment(**extra):
    """For a child process, which can then import the toys and the examples."""
    return os.environ | {"PYTHONPATH": os.pathsep.join(IMPORTABLE)} | extra


def shell(line, *more, env=None, **options):
    """The installed command, in its own process."""
    arguments = [PGRUN, *line.split(), *map(str, more)]
    return subprocess.run(
        arguments,
        capture_output=True,
        text=True,
        env=environment(**env or {}),
        timeout=300,
        **options,
    )


def python(code, env=None):
    done = subprocess.run(
        [sys.executable, "-c", code],
        capture_output=True,
        text=True,
        env=environment(**env or {}),
        timeout=300,
    )
    assert done.returncode == 0, done.stderr
    return done.stdout


def start(line, **options):
    pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.STDOUT, "text": True}
    return subprocess.Popen(
        [PGRUN, *line.split()], env=environment(), start_new_session=True, **pipes, **options
    )


def wait_until(condition, seconds=120):
    deadline = time.monotonic() + seconds
    while not condition():
        assert time.monotonic() < deadline, "timed out"
        time.sleep(0.01)


def summary(folder):
    return json.loads(Path(folder, "summary.json").read_text())


def assert_same_run(first, second, budget_differs=False):
    """Logs, weights and kept policies agree to the bit.

    Policies are kept at tenths of the budget, so runs whose budget once differed share only some.
    """
    for name in ("episodes.csv", "updates.csv"):
        assert Path(first, name).read_bytes() == Path(second, name).read_bytes(), name
    assert summary(first)["final_return"] == summary(second)["final_return"]
    one, other = read_checkpoint(Path(first)), read_checkpoint(Path(second))
    marks = [{k: v[:3] for k, v in c.kept.items()} for c in (one, other)]
    labels = one.kept.keys() & other.kept.keys()
    assert {"0", "best"} <= labels and all(marks[0][label] == marks[1][label] for label in labels)
    assert budget_differs or marks[0] == marks[1]
    pairs = [(one.tensors, other.tensors)]
    pairs += [(one.kept[label].tensors, other.kept[label].tensors) for label in labels]
    for ours, theirs in pairs:
        assert ours.keys() == theirs.keys()
        # Two tables are as wide as the population needed.
        for name in ours.keys() - {"estimator/baseline/table", "tally/ledger"}:
            assert ours[name].tobytes() == theirs[name].tobytes(), name


def board_scalars(folder, tag):
    """(step, value) pairs, as TensorBoard's own loader reads them."""
    from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

    events = EventAccumulator(str(folder), size_guidance={"scalars": 0}).Reload()
    return [(event.step, event.value) for event in events.Scalars(tag)]


def csv_rows(path):
    return list(csv.DictReader(Path(path).read_text().splitlines()))


def score_of(returns, lengths):
    """Straight from its definition."""
    steps = sum(lengths)
    span = min(max(sum(lengths[-100:]), Fraction(steps, 50)), Fraction(steps, 5))
    return np.mean(
        [
            value
            for value, end in zip(returns, np.cumsum(lengths), strict=True)
            if steps - end < span
        ]
    )
