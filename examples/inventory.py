"""A shop that orders stock each morning, for 60 days. inventory.sh works through it.

pgrun env=gym env.id=inventory:Inventory-v0 env.action_mask=true
"""

from typing import Any

import numpy as np
from gymnasium import spaces

from pgrun.envs import Dynamics, poisson, register

DAYS, CRATE, MOST_CRATES = 60, 5, 6
PRICE, UNIT_COST, DELIVERY_COST, STORAGE_COST = 4.0, 2.0, 8.0, 0.1
STOCK, ON_ORDER, STOCKOUTS, DAY = range(4)


def reset(state: np.ndarray, rng: np.ndarray, shop: Any) -> None:
    state[STOCK] = shop.capacity // 2


def step(state: np.ndarray, action: np.ndarray, rng: np.ndarray, shop: Any) -> tuple[float, bool]:
    """Yesterday's order arrives, today's is placed, and the customers come."""
    stock, ordered = min(state[STOCK] + state[ON_ORDER], shop.capacity), CRATE * action[0]
    wanted = poisson(rng, shop.demand)
    sold = min(wanted, stock)
    state[STOCK], state[ON_ORDER] = stock - sold, ordered
    state[STOCKOUTS] += wanted > stock
    state[DAY] += 1
    costs = UNIT_COST * ordered + DELIVERY_COST * (ordered > 0) + STORAGE_COST * state[STOCK]
    return PRICE * sold - costs, state[DAY] == DAYS


def observe(state: np.ndarray, observation: np.ndarray, shop: Any) -> None:
    observation[0], observation[1] = state[STOCK] + state[ON_ORDER], DAYS - state[DAY]


def mask(state: np.ndarray, allowed: np.ndarray, shop: Any) -> None:
    """Order no more than there is room for."""
    for crates in range(1, len(allowed)):
        allowed[crates] = state[STOCK] + state[ON_ORDER] + CRATE * crates <= shop.capacity


register(
    "Inventory-v0",
    Dynamics(
        reset,
        step,
        observe,
        state_size=4,
        parameters={"demand": 5.0, "capacity": 40},
        mask=mask,
        logged={"stockouts": STOCKOUTS},
    ),
    observation_space=spaces.Box(0, np.inf, (2,)),  # stock, and days left
    action_space=spaces.Discrete(MOST_CRATES + 1),
    max_episode_steps=DAYS,
)


def reorder(observation: np.ndarray) -> int:
    """The shopkeeper's rule: five crates whenever stock is down to ten."""
    return 5 if observation[0] <= 10 else 0
