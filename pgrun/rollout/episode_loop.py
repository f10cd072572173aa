"""Episodes of compiled dynamics, played in lockstep so that they share matrix products.

`reset`, `step`, `observe` and `mask` stand for an environment's functions, bound when it is linked.
Steps go into `log` as they happen, and `sort_steps` finds their order afterwards.
"""

from typing import Any, NamedTuple

import numpy as np

from pgrun.config.schema import ENDLESS_STEPS
from pgrun.kernels.link import inlined
from pgrun.policy.compiled_policy import MOST_AT_ONCE, CompiledPolicy, outputs_for
from pgrun.policy.distribution import Sampler, sample
from pgrun.rollout.base import Request, episode_keys
from pgrun.rollout.batch import Batch

reset: Any = None
step: Any = None
observe: Any = None
mask: Any = None

LOG_IS_FULL, ENDLESS = -1, -2


class Games(NamedTuple):
    """The episodes being played."""

    limit: int  # on their steps, or 0
    parameters: np.ndarray  # the environment's
    runs: np.ndarray  # [episodes]
    states: np.ndarray  # [episodes, state size]
    env_streams: np.ndarray  # [episodes, 1]
    action_streams: np.ndarray
    playing: np.ndarray  # those that have not ended, in order
    action: np.ndarray  # the one that is being taken
    episode_of_row: np.ndarray  # for each row of the log
    order: np.ndarray  # the log's rows, sorted by episode and time


def start(
    request: Request, done: np.ndarray, first: int, stop: int, games: Games, log: Batch
) -> None:
    """Reset the request's episodes `first` to `stop`, which follow the `done` of each run."""
    offset = 0
    for run in range(len(done)):
        for place in range(max(first, offset), min(stop, offset + request.sizes[run])):
            episode = place - first
            keys = episode_keys(request, run, done[run] + place - offset)
            games.env_streams[episode, 0], games.action_streams[episode, 0] = keys
            games.runs[episode], games.playing[episode] = run, episode
            log.episode_returns[episode] = 0.0
            _clear(games.states[episode])
            reset(games.parameters, games.states[episode], games.env_streams[episode])
        offset += request.sizes[run]


@inlined
def look(games: Games, playing: np.ndarray, log: Batch, row: int) -> None:
    for episode in playing:
        _clear(log.observations[row])
        observe(games.parameters, games.states[episode], log.observations[row])
        if log.allowed.shape[1]:
            for option in range(log.allowed.shape[1]):
                log.allowed[row, option] = True
            mask(games.parameters, games.states[episode], log.allowed[row])
        row += 1


@inlined
def act(sampler: Sampler, games: Games, playing: np.ndarray, t: int, log: Batch, row: int) -> int:
    """Step each episode from its outputs in the log. Those that go on move to the front of `playing`.

    Returns how many they are.
    """
    going = 0
    for episode in playing:
        noise, reward, ended = games.action_streams[episode], 0.0, True
        outputs, allowed, action = log.outputs[row], log.allowed[row], log.actions[row]
        if sample(sampler, outputs, allowed, noise, action, games.action):
            result = step(
                games.parameters, games.states[episode], games.action, games.env_streams[episode]
            )
            reward, ended = float(result[0]), bool(result[1])
        games.episode_of_row[row], log.t[row], log.rewards[row] = episode, t, reward
        log.episode_returns[episode] += reward
        if ended or t + 1 == games.limit:
            log.lengths[episode], log.terminated[episode] = t + 1, ended
            _clear(log.final_observations[episode])
            observe(games.parameters, games.states[episode], log.final_observations[episode])
        else:
            playing[going] = episode
            going += 1
        row += 1
    return going


def sort_steps(games: Games, log: Batch, episodes: int) -> None:
    first_steps, rows = games.playing, 0  # no longer needed for its own purpose
    for episode in range(episodes):
        first_steps[episode], rows = rows, rows + log.lengths[episode]
    for row in range(rows):
        games.order[first_steps[games.episode_of_row[row]] + log.t[row]] = row


def play(
    request: Request,
    done: np.ndarray,
    first: int,
    stop: int,
    games: Games,
    log: Batch,
    sampler: Sampler,
    policy: CompiledPolicy,
) -> int:
    """All of the above with the compiled MLP. Returns the steps, or one of the two codes."""
    start(request, done, first, stop, games, log)
    row, group = np.int64(0), 0  # a literal 0 would have `look` and `act` compiled twice
    while group < stop - first:
        run, end = games.runs[group], group + 1
        while end < min(group + MOST_AT_ONCE, stop - first) and games.runs[end] == run:
            end += 1
        count, t = end - group, np.int64(0)
        while count:
            if row + count > len(log.rewards):
                return LOG_IS_FULL
            if t == ENDLESS_STEPS and not games.limit:
                return ENDLESS
            playing, rows = games.playing[group : group + count], slice(row, row + count)
            look(games, playing, log, row)
            outputs_for(policy, run, log.observations[rows], log.outputs[rows])
            row, t, count = row + count, t + 1, act(sampler, games, playing, t, log, row)
        group = end
    sort_steps(games, log, stop - first)
    return int(row)


@inlined
def _clear(values: np.ndarray) -> None:
    for index in range(len(values)):
        values[index] = 0.0
