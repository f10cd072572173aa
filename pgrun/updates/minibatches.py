"""Many steps on one batch, each on some of its rows: for `clipped`, `per_step` and the critic.

`_climb` is the loop. With the compiled MLP it is one kernel for each run. With any other network,
or minibatches that are worth sharing among threads, it runs as Python on the whole population.
"""

import functools
import math
from typing import Any, NamedTuple

import numpy as np

from pgrun.kernels.each import Layout, PerEpisode, PerRun, PerStep, each_run
from pgrun.kernels.link import inlined, with_names
from pgrun.kernels.randomness import SHUFFLING, integer, stream_key
from pgrun.policy.mlp import CompiledMlp
from pgrun.policy.mlp_kernels import Mlp, forward, vjp
from pgrun.updates.objective import Objective, linked, slopes_at
from pgrun.updates.optimisers import Optimiser, OptimiserArrays, ascend, dot

PLAN = np.dtype([
    ("parts", "i8"),  # minibatches in an epoch. With 0, each step is one, for a single epoch
    ("turns", "i8"),  # how many are taken in all
    ("split_steps", "i8"),  # unless 0, each so many steps of a long batch get that many turns
    ("seed", "i8"),  # for shuffling, or -1 to deal the steps in order
    ("epoch", "i8"),  # the number of the first
    ("max_kl", "f8"),  # a minibatch beyond this ends the turns
    ("turn", "i8"),
    ("steps", "i8"),  # in the present minibatch,
    ("kl", "f8"),  # and the sum of their KL, where the objective adds it up
    ("first_norm", "f8"),  # of the first minibatch's gradient
])  # fmt: skip


def new_plan(runs: int, **fields: Any) -> np.ndarray:
    plan = np.zeros(runs, PLAN)
    for name, values in ({"seed": -1, "max_kl": math.inf} | fields).items():
        plan[name] = values
    return plan


class Minibatches(NamedTuple):
    plan: PerRun
    by_episode: bool  # a network with a memory needs each step's whole past
    lengths: PerEpisode
    firsts: PerEpisode  # room for where each starts
    order: PerStep  # of the steps, or the episodes
    rows: PerStep  # first come those of the present minibatch
    rng: np.ndarray


class _Room(NamedTuple):
    """For one minibatch at a time."""

    inputs: np.ndarray
    kept: np.ndarray
    outputs: np.ndarray
    slopes: np.ndarray


def _climb(
    mlp: Mlp,
    room: _Room,
    terms: Any,
    inputs: PerStep,
    minibatches: Minibatches,
    optimiser: OptimiserArrays,
    rate: PerRun[float],
    gradient: np.ndarray,
    outputs: PerStep,
) -> None:
    minibatches.plan["turn"] = 0
    while _deal(minibatches):
        _differentiate(mlp, room, optimiser, terms, inputs, minibatches, gradient, outputs)
        _step(minibatches.plan, optimiser, gradient, rate)


def _deal(to: Minibatches) -> bool:
    """The next minibatch, if there is one. Steps go to each in turn, so each covers every episode."""
    plan, order = to.plan, to.order
    units = len(to.lengths) if to.by_episode else len(order)
    parts, turns = plan.parts or units, plan.turns if plan.parts else units
    splits = max(units // plan.split_steps, 1) if plan.split_steps else 1
    plan.steps, plan.kl = 0, 0.0
    while not plan.steps and plan.turn < splits * turns and plan.turn >= 0:
        split, turn = divmod(plan.turn, turns)
        epoch, part = divmod(turn, parts)
        shuffles = plan.seed >= 0 and parts > 1
        if not plan.turn or (shuffles and not part):
            _arrange(to, units, shuffles, epoch)
        for place in range(split + part * splits, units, splits * parts):
            unit = order[place]
            first, count = (to.firsts[unit], to.lengths[unit]) if to.by_episode else (unit, 1)
            for row in range(first, first + count):
                to.rows[plan.steps] = row
                plan.steps += 1
        plan.turn += 1
    return bool(plan.steps > 0)


@inlined
def _arrange(to: Minibatches, units: int, shuffles: bool, epoch: int) -> None:
    """An inside-out Fisher-Yates shuffle gives each unit its place in the order."""
    to.rng[0] = stream_key(to.plan.seed, SHUFFLING, to.plan.epoch + epoch)
    for unit in range(units):
        other = integer(to.rng, unit + 1) if shuffles else unit
        to.rows[unit] = to.rows[other]
        to.rows[other] = unit
    for unit in range(units):
        to.order[to.rows[unit]] = unit
    for episode in range(len(to.lengths)):
        to.firsts[episode] = to.firsts[episode - 1] + to.lengths[episode - 1] if episode else 0


@inlined
def _differentiate(
    mlp: Mlp,
    room: _Room,
    optimiser: OptimiserArrays,
    terms: Any,
    inputs: np.ndarray,
    minibatches: Minibatches,
    gradient: np.ndarray,
    outputs: np.ndarray,
) -> None:
    count, rows = minibatches.plan.steps, minibatches.rows
    for at in range(count):
        for column in range(inputs.shape[1]):
            room.inputs[at, column] = inputs[np.uint64(rows[at]), column]
    forward(mlp, optimiser.parameters, room.inputs[:count], room.kept, room.outputs[:count])
    for at in range(count):
        slopes_at(terms, rows[at], count, room.outputs[at], room.slopes[at])
        outputs[rows[at]] = room.outputs[at, 0]
    vjp(mlp, optimiser.parameters, room.inputs[:count], room.kept, room.slopes[:count], gradient)


def _step(plan: PerRun, optimiser: OptimiserArrays, gradient: PerRun, rate: PerRun[float]) -> None:
    if plan.turn == 1 and plan.steps:
        plan.first_norm = math.sqrt(dot(gradient, gradient))
    if plan.kl > plan.max_kl * plan.steps:
        plan.turn = -1
    elif plan.steps:
        ascend(optimiser, gradient, rate)


_deal_each, _step_each = each_run(_deal), each_run(_step)


def climb(
    objective: Objective, optimiser: Optimiser, plan: np.ndarray, rates: np.ndarray
) -> np.ndarray:
    """Returns [steps]: the network's first output at each, just before it was last learned from."""
    network, layout, steps = objective.network, objective.layout, len(objective.inputs)
    minibatches = Minibatches(
        plan, network.has_memory, layout.lengths, np.empty_like(layout.lengths),
        np.empty(steps, np.int64), np.empty(steps, np.int64), np.empty(1, np.uint64),
    )  # fmt: skip
    outputs, given = np.empty(steps, np.float32), (objective.terms, objective.inputs)
    given += (minibatches, optimiser.arrays, rates)  # type: ignore[assignment]
    if objective.is_compiled and (room := _room_for(network, layout, steps, plan[0]["parts"])):
        assert isinstance(network, CompiledMlp)
        mlp, gradient = network.for_thread(), np.empty_like(network.parameters[0])
        return linked(_climb, objective.slopes_at)(layout, mlp, room, *given, gradient, outputs)

    starts = layout.steps.cumsum() - layout.steps

    def deal(_: Minibatches) -> bool:
        return bool(_deal_each(layout, minibatches).plan["steps"][layout.counts > 0].any())

    def differentiate(*_: Any) -> None:
        part, rows = objective, slice(None)
        if (counts := plan["steps"] * (layout.counts > 0)).sum() < steps:
            own = Layout.of_runs(counts)
            rows = minibatches.rows[starts.repeat(counts) + own.places] + starts.repeat(counts)
            part = objective.select(rows, own)
        at = part.linearised()
        gradient[:], outputs[rows] = part.gradient(at.outputs, at.vjp), at.outputs[:, 0]

    gradient, step = np.empty_like(network.parameters), functools.partial(_step_each, layout)
    loop = with_names(_climb, _deal=deal, _differentiate=differentiate, _step=step)
    loop(None, None, *given, gradient, outputs)
    return outputs


def _room_for(network: Any, layout: Layout, steps: int, parts: int) -> _Room | None:
    """None if a run's minibatch is large enough to split, since its sums then take another order."""
    most = -(-steps // parts) if parts else 1
    if not network.is_one_part(most):
        most = -(-layout.steps.max() // parts)
    if not network.is_one_part(most):
        return None
    inputs = np.empty((most, network.input_size), np.float32)
    outputs, slopes = np.empty((2, most, network.num_outputs), np.float32)
    return _Room(inputs, network.room_to_keep(most), outputs, slopes)
