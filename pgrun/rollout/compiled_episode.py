"""Episodes of compiled dynamics, played in lockstep so that they share matrix products.

`reset`, `step`, `observe` and `mask` stand for an environment's functions, bound when it is linked.
Steps go into `buffer` as they happen, and `gather` sorts them afterwards.
"""

from typing import Any, NamedTuple

import numpy as np

from pgrun.config.schema import ENDLESS_STEPS
from pgrun.kernels.link import inlined, kernel
from pgrun.policy.distribution import Sampler, sample
from pgrun.policy.mlp_kernels import MOST_AT_ONCE, CompiledPolicy, outputs_for
from pgrun.rollout.base import Request, episode_keys
from pgrun.rollout.batch import Batch

reset: Any = None
step: Any = None
observe: Any = None
mask: Any = None

BUFFER_IS_FULL, ENDLESS = -1, -2


class Envs(NamedTuple):
    """An environment for each episode being played."""

    limit: int  # on their steps, or 0
    parameters: np.ndarray  # [runs, bytes]: the environment's
    runs: np.ndarray  # [episodes]
    states: np.ndarray  # [episodes, state size]
    env_streams: np.ndarray  # [episodes, 1]
    action_streams: np.ndarray
    playing: np.ndarray  # those that have not ended, in order
    action: np.ndarray  # the one that is being taken
    episode_of_row: np.ndarray  # for each row of the buffer


def reset_all(
    request: Request, done: np.ndarray, first: int, stop: int, envs: Envs, buffer: Batch
) -> None:
    """Reset the request's episodes `first` to `stop`, which follow the `done` of each run."""
    offset = 0
    for run in range(len(done)):
        for place in range(max(first, offset), min(stop, offset + request.sizes[run])):
            episode = place - first
            keys = episode_keys(request, run, done[run] + place - offset)
            envs.env_streams[episode, 0], envs.action_streams[episode, 0] = keys
            envs.runs[episode], envs.playing[episode] = run, episode
            buffer.episode_returns[episode] = 0.0
            _clear(envs.states[episode])
            reset(envs.parameters[run], envs.states[episode], envs.env_streams[episode])
        offset += request.sizes[run]


@inlined
def observe_all(envs: Envs, playing: np.ndarray, buffer: Batch, row: int) -> None:
    for episode in playing:
        parameters = envs.parameters[envs.runs[episode]]
        _clear(buffer.observations[row])
        observe(parameters, envs.states[episode], buffer.observations[row])
        if buffer.allowed.shape[1]:
            for option in range(buffer.allowed.shape[1]):
                buffer.allowed[row, option] = True
            mask(parameters, envs.states[episode], buffer.allowed[row])
        row += 1


@inlined
def step_all(
    sampler: Sampler, envs: Envs, playing: np.ndarray, t: int, buffer: Batch, row: int
) -> int:
    """Step each episode from its outputs in the buffer. Those that go on move to the front of `playing`.

    Returns how many they are.
    """
    going = 0
    for episode in playing:
        parameters = envs.parameters[envs.runs[episode]]
        noise, reward, ended = envs.action_streams[episode], 0.0, True
        outputs, allowed, action = buffer.outputs[row], buffer.allowed[row], buffer.actions[row]
        if sample(sampler, outputs, allowed, noise, action, envs.action):
            result = step(parameters, envs.states[episode], envs.action, envs.env_streams[episode])
            reward, ended = float(result[0]), bool(result[1])
        envs.episode_of_row[row], buffer.t[row], buffer.rewards[row] = episode, t, reward
        buffer.episode_returns[episode] += reward
        if ended or t + 1 == envs.limit:
            buffer.lengths[episode], buffer.terminated[episode] = t + 1, ended
            _clear(buffer.final_observations[episode])
            observe(parameters, envs.states[episode], buffer.final_observations[episode])
        else:
            playing[going] = episode
            going += 1
        row += 1
    return going


def play(
    request: Request,
    done: np.ndarray,
    first: int,
    stop: int,
    envs: Envs,
    buffer: Batch,
    sampler: Sampler,
    policy: CompiledPolicy,
) -> int:
    """All of the above with the compiled MLP. Returns the steps, or one of the two codes."""
    reset_all(request, done, first, stop, envs, buffer)
    row, group = np.int64(0), 0  # a literal 0 would have its callees compiled twice
    while group < stop - first:
        run, end = envs.runs[group], group + 1
        while end < min(group + MOST_AT_ONCE, stop - first) and envs.runs[end] == run:
            end += 1
        count, t = end - group, np.int64(0)
        while count:
            if row + count > len(buffer.rewards):
                return BUFFER_IS_FULL
            if t == ENDLESS_STEPS and not envs.limit:
                return ENDLESS
            playing, rows = envs.playing[group : group + count], slice(row, row + count)
            observe_all(envs, playing, buffer, row)
            outputs_for(policy, run, buffer.observations[rows], buffer.outputs[rows])
            count = step_all(sampler, envs, playing, t, buffer, row)
            row, t = rows.stop, t + 1
        group = end
    return int(row)


@inlined
def _clear(values: np.ndarray) -> None:
    for index in range(len(values)):
        values[index] = 0.0


@inlined
def _copy_rows(source: np.ndarray, row: int, target: np.ndarray, place: int, count: int) -> None:
    width = source.shape[1]
    for index in range(count * width):
        target.flat[np.uint64(place * width + index)] = source.flat[np.uint64(row * width + index)]


@kernel
def gather(envs: Envs, logged: np.ndarray, buffer: Batch, batch: Batch) -> None:
    """Copy the buffer's steps to `batch`, by episode and time. `logged` are places in the state."""
    first_steps, rows = envs.playing, 0  # no longer needed for its own purpose
    for episode in range(len(batch.lengths)):
        first_steps[episode], rows = rows, rows + buffer.lengths[episode]
        batch.lengths[episode] = buffer.lengths[episode]
        batch.episode_returns[episode] = buffer.episode_returns[episode]
        batch.terminated[episode] = buffer.terminated[episode]
        for key in range(len(logged)):
            batch.info[episode, key] = envs.states[episode, logged[key]]
    _copy_rows(buffer.final_observations, 0, batch.final_observations, 0, len(batch.lengths))
    row = 0
    while row < rows:  # an episode that played alone has its steps together already
        episode, count = envs.episode_of_row[row], 1
        while row + count < rows and envs.episode_of_row[row + count] == episode:
            count += 1
        place = first_steps[episode] + buffer.t[row]
        for later in range(count):
            batch.rewards[place + later] = buffer.rewards[row + later]
            batch.t[place + later] = buffer.t[row + later]
        _copy_rows(buffer.observations, row, batch.observations, place, count)
        _copy_rows(buffer.actions, row, batch.actions, place, count)
        _copy_rows(buffer.outputs, row, batch.outputs, place, count)
        _copy_rows(buffer.features, row, batch.features, place, count)
        _copy_rows(buffer.allowed, row, batch.allowed, place, count)
        row += count
