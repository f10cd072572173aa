"""Whole episodes of compiled dynamics, as one kernel for the CPU and CUDA alike.

`reset`, `step` and `observe` stand for an environment's functions, and are bound when it is linked.
"""

from typing import Any

import numpy as np

from pgrun.envs.dynamics import Dynamics
from pgrun.kernels.randomness import stream_key
from pgrun.policy.mlp_kernels import forward, row_length
from pgrun.rollout.acting import NUMBER, RUN, SEED, START, sample, write_input

reset: Any = None
step: Any = None
observe: Any = None


def bindings(dynamics: Dynamics) -> dict[str, Any]:
    return {"reset": dynamics.reset, "step": dynamics.step, "observe": dynamics.observe}


def claim_rows(cursor: np.ndarray, count: int) -> int:
    cursor[0] += count
    return cursor[0] - count


def play_together(
    first: int,
    stop: int,
    task: tuple[Any, ...],
    network: tuple[Any, ...],
    space: tuple[Any, ...],
    books: tuple[Any, ...],
    log: tuple[Any, ...],
    scratch: np.ndarray,
) -> None:
    """Play episodes `first` to `stop`, all of one run, in lockstep so that they share matrix products.

    Steps are appended to `log` as they happen, each with its episode and time. If the log fills,
    this returns early with the cursor past its end.
    """
    schedule, purpose, limit = task
    parameters, layers, activation, log_std_at, shifts, scales = network
    lengths, totals, terminals, finals, states, streams, mapped, seats = books
    cursor, places, observations, actions, outputs, rewards = log
    run, stride = schedule[first, RUN], row_length(layers)
    own = parameters[run]

    for episode in range(first, stop):
        seed = schedule[episode, SEED]
        streams[episode, 0, 0] = stream_key(seed, purpose, schedule[episode, START])
        streams[episode, 1, 0] = stream_key(seed, purpose + 1, schedule[episode, NUMBER])
        for index in range(states.shape[1]):
            states[episode, index] = 0.0
        reset(states[episode], streams[episode, 0])
        seats[episode], totals[episode] = episode, 0.0

    playing, t = stop - first, 0
    while playing:
        row = claim_rows(cursor, playing)
        if row + playing > len(rewards):
            return
        for seat in range(playing):
            observation = observations[row + seat]
            _observe_into(observation, states[seats[first + seat]])
            write_input(observation, shifts[run], scales[run], scratch, seat * stride)
        forward(own, layers, activation, scratch, outputs[row : row + playing])

        # Backwards, so that the last episode can take the seat of one that ends.
        for seat in range(playing - 1, -1, -1):
            episode, at = seats[first + seat], row + seat
            places[at, 0], places[at, 1] = episode, t
            noise, reward, ended = streams[episode, 1], 0.0, True
            if sample(outputs[at], own[log_std_at:], space, noise, actions[at], mapped[episode]):
                result = step(states[episode], mapped[episode], streams[episode, 0])
                reward, ended = float(result[0]), bool(result[1])
            rewards[at] = reward
            totals[episode] += reward
            if ended or t + 1 == limit:
                lengths[episode], terminals[episode] = t + 1, ended
                _observe_into(finals[episode], states[episode])
                playing -= 1
                seats[first + seat] = seats[first + playing]
        t += 1


def _observe_into(observation: np.ndarray, state: np.ndarray) -> None:
    for index in range(len(observation)):
        observation[index] = 0.0
    observe(state, observation)
