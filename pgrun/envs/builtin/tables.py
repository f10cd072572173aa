"""Gymnasium's FrozenLake, Taxi and CliffWalking, read from their own transition tables.

The state is one number. The parameters are the table: for each state, action and outcome, the
cumulative probability, the next state, the reward and whether the episode ends.
"""

from typing import Any

import numpy as np

from pgrun.envs.dynamics import Dynamics
from pgrun.kernels.randomness import uniform

CLASSES = {
    "gymnasium.envs.toy_text.frozen_lake.FrozenLakeEnv",
    "gymnasium.envs.toy_text.taxi.TaxiEnv",
    "gymnasium.envs.toy_text.cliffwalking.CliffWalkingEnv",
}
CUMULATIVE, NEXT_STATE, REWARD, ENDS = range(4)


def reset(state: np.ndarray, rng: np.ndarray, table: Any) -> None:
    drawn, first = uniform(rng, 0.0, table.starts[-1]), 0
    while table.starts[first] <= drawn:
        first += 1
    state[0] = first


def step(state: np.ndarray, action: np.ndarray, rng: np.ndarray, table: Any) -> tuple[float, bool]:
    outcomes = table.outcomes[int(state[0]), int(action[0])]
    drawn = uniform(rng, 0.0, 1.0)
    which = 0
    while outcomes[which, CUMULATIVE] <= drawn:
        which += 1
    state[0] = outcomes[which, NEXT_STATE]
    return outcomes[which, REWARD], outcomes[which, ENDS] != 0


def observe(state: np.ndarray, observation: np.ndarray, table: Any) -> None:
    observation[0] = state[0]


def mask(state: np.ndarray, allowed: np.ndarray, table: Any) -> None:
    for action in range(len(allowed)):
        allowed[action] = table.allowed[int(state[0]), action] != 0


def read_table(env: Any) -> Dynamics | None:
    """None if the environment does more than its table says."""
    if getattr(env, "fickle_passenger", False) or env.render_mode:
        return None
    states, actions = env.observation_space.n, env.action_space.n
    listed = {(s, a): env.P[s][a] for s in range(states) for a in range(actions)}
    outcomes = np.zeros((states, actions, max(map(len, listed.values())), 4))
    for (state, action), rows in listed.items():
        outcomes[state, action, : len(rows)] = rows
        cumulative = outcomes[state, action, : len(rows), CUMULATIVE]
        cumulative[:] = *cumulative.cumsum()[:-1], 1.0  # rounding must not leave a gap at the top
    table = {"starts": np.cumsum(env.initial_state_distrib), "outcomes": outcomes}
    if not table["starts"][-1] > 0:  # a map with no start
        return None
    if has_mask := hasattr(env, "action_mask"):
        table["allowed"] = np.array([env.action_mask(state) for state in range(states)])
    return Dynamics(reset, step, observe, 1, parameters=table, mask=mask if has_mask else None)
