"""On a first run, a spare core compiles the kernels that learn while this one compiles those that play.

The two meet only in the cache on disk. If the other is late or fails, this one compiles them itself.
"""

import contextlib
from collections.abc import Callable, Iterator
from multiprocessing.connection import Connection

import numpy as np
from gymnasium.spaces import Discrete
from msgspec.structs import replace

from pgrun.config.schema import Settings
from pgrun.envs.catalogue import facts_from_spaces
from pgrun.envs.saved_spaces import Spaces
from pgrun.estimator.baselines.base import Context
from pgrun.estimator.estimator import Estimator
from pgrun.policy.policy import Backend, Policy
from pgrun.rollout.batch import Batch, empty_batch, find_faults
from pgrun.system.processes import Child, Cores
from pgrun.training.counters import Counters
from pgrun.updates import UPDATE_RULES
from pgrun.updates.optimisers import Optimiser, norms


@contextlib.contextmanager
def head_start(settings: Settings, cores: Cores) -> Iterator[Callable[[], None]]:
    """Yields the function that starts it."""
    with contextlib.ExitStack() as stack:

        def start() -> None:
            if cores.count > 1 and cores.start_method:
                stack.callback(Child(cores, _learn_from_nothing, settings).kill)

        yield start


@np.errstate(all="ignore")
def _learn_from_nothing(_: Connection, settings: Settings) -> None:
    """One update, on the smallest task. A kernel's code is the same for any size."""
    env = facts_from_spaces(Spaces(Discrete(2), Discrete(2)), settings.env)
    net, init = replace(settings.net, hidden=[]), replace(settings.init, bias=None)
    runs = [replace(settings, net=net, init=init, group_size=None)]
    policy = Policy(runs, env, backend := Backend(settings))
    estimator = Estimator(Context(runs, policy, None, backend))
    zeros = Batch(*map(np.zeros_like, empty_batch(env, 2, 2)))
    batch = policy.as_seen(zeros._replace(lengths=np.array([1, 1]), counts=np.array([2])))
    objective = estimator.objective(policy, batch, estimate := estimator.estimate(batch))
    rule = UPDATE_RULES[settings.update](runs, Optimiser(settings.optimizer, policy.network))
    gradient = rule.gradient(objective, batch.outputs)
    find_faults(batch, norms(gradient, batch.layout), batch.counts)
    rule.update(objective, batch.outputs, gradient, np.zeros(1), batch.counts)
    estimator.fit(batch, estimate.returns)
    Counters(runs).add(batch)
