import csv
import functools
import json
import os
import subprocess
import sys
import time
from pathlib import Path

import numpy as np
import pytest
import torch
from msgspec.structs import replace

from pgrun.config.compose import Composer, own_hydra_state, settings_of, task_tree
from pgrun.store.checkpoint import read_checkpoint
from pgrun.system.processes import Cores
from pgrun.training.population import Population

ROOT = Path(__file__).parents[1]
PGRUN = str(Path(sys.executable).with_name("pgrun"))
NETWORKS = ["net.compiled=true", "net.compiled=false"]
BASELINES = ["none", "mean", "leave_one_out", "running", "linear", "value"]
posix_only = pytest.mark.skipif(os.name == "nt", reason="needs POSIX signals, fork or limits")


@functools.cache
def settings_for(line):
    with own_hydra_state():
        return settings_of(task_tree(Composer().compose(line.split())), line.split())


def population_for(line, seeds=(0,), device="cpu"):
    return Population([replace(settings_for(line), seed=seed) for seed in seeds], device, Cores())


def objective_of(population, batch):
    estimator = population.estimator
    return estimator.objective(population.policy, batch, estimator.estimate(batch))


def gradient_of(population, batch, just_acted=True):
    """g, as a tensor [runs, parameters] in torch's order."""
    objective = objective_of(population, batch)
    gradient = objective.gradient(batch.outputs if just_acted else objective.outputs())
    return torch.tensor(gradient[:, population.policy.network.columns]).double()


def scores_of(population, batch):
    """Each step's log-probability and entropy, as learning sees them."""
    objective = objective_of(population, batch)
    objective.slopes(objective.outputs())
    return torch.tensor(objective.terms.log_probs), torch.tensor(objective.terms.entropy)


def set_parameters(population, values):
    population.policy.network.load_state({"network/parameters": np.asarray(values)})


def environment(**extra):
    """For a child process, which can then import the toys and the examples."""
    path = os.pathsep.join(str(ROOT / name) for name in ("tests", "examples"))
    return os.environ | {"PYTHONPATH": path} | extra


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
    one, other = read_checkpoint(Path(first)), read_checkpoint(Path(second))
    marks = [
        {k: (v.episodes, v.recent_return) for k, v in c.snapshots.items()} for c in (one, other)
    ]
    labels = one.snapshots.keys() & other.snapshots.keys()
    assert {"0", "best"} <= labels and all(marks[0][label] == marks[1][label] for label in labels)
    assert budget_differs or marks[0] == marks[1]
    pairs = [(one.tensors, other.tensors)]
    pairs += [(one.snapshots[label].tensors, other.snapshots[label].tensors) for label in labels]
    for ours, theirs in pairs:
        assert ours.keys() == theirs.keys()
        for name in ours.keys() - {"estimator/baseline/table"}:  # as wide as the population needed
            assert ours[name].tobytes() == theirs[name].tobytes(), name


def board_scalars(folder, tag):
    """(step, value) pairs, as TensorBoard's own loader reads them."""
    from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

    events = EventAccumulator(str(folder), size_guidance={"scalars": 0}).Reload()
    return [(event.step, event.value) for event in events.Scalars(tag)]


def csv_rows(path):
    return list(csv.DictReader(Path(path).read_text().splitlines()))
