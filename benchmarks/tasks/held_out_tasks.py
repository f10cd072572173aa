"""More tasks. No recipe was tuned on any but Bidding. `python held_out_tasks.py` prints their MARKS."""

import math

import gymnasium as gym
import numpy as np
from everyday_tasks import floats, mean_return
from gymnasium import spaces

MARKS = {
    "Greenhouse": (-1.029e05, -1.093e04),
    "Bidding": (0.5208, 103.1),
    "Junction": (-3.654e04, -2436),
    "Dosing": (-0.04125, -0.0009393),
    "Engines": (-9191, -2419),
    "Rota": (-1.623e04, -6701),
    "Adverts": (1596, 2.156e04),
}


class Greenhouse(gym.Env):
    """A year in quarter hours, as one episode. The heater's power is in watts."""

    observation_space = spaces.Box(-np.inf, np.inf, (2,))
    action_space = spaces.Box(0.0, 20_000.0, (1,))

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.t, self.inside, self.outside = 0, 15.0, 0.0
        return floats(self.inside, self.outside), {}

    def step(self, action):
        watts, self.t = float(action[0]), self.t + 1
        self.inside += watts / 8000 - 0.06 * (self.inside - self.outside)
        season, day = math.cos(math.tau * self.t / 35_040), math.cos(math.tau * self.t / 96)
        self.outside = 7 - 7 * season - 4 * day + self.np_random.normal()
        reward = -watts / 20_000 - 0.3 * abs(self.inside - 20)
        return floats(self.inside, self.outside), reward, False, self.t == 35_040, {}

    def rule(self):
        return floats(np.clip(480 * (20 - self.outside) + 4000 * (20 - self.inside), 0, 20_000))


class Bidding(gym.Env):
    """One sealed bid, with no upper bound, against a rival who bids anything up to 1000."""

    observation_space = spaces.Box(200, 1000, (1,))
    action_space = spaces.Box(0.0, np.inf, (1,))

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.worth = self.np_random.uniform(200, 1000)
        return floats(self.worth), {}

    def step(self, action):
        bid = float(action[0])
        has_won = bid > self.np_random.uniform(0, 1000)
        return floats(self.worth), has_won * (self.worth - bid), True, False, {}

    def rule(self):
        return floats(self.worth / 2)


class Junction(gym.Env):
    """Give one of two roads the green light. A change stops both for two steps."""

    observation_space = spaces.Box(0, np.inf, (4,))
    action_space = spaces.Discrete(2)

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.t, self.queues, self.green, self.pause = 0, [0, 0], 0, 0
        return floats(*self.queues, self.green, self.pause), {}

    def step(self, action):
        if action != self.green:
            self.green, self.pause = int(action), 2
        if self.pause:
            self.pause -= 1
        else:
            self.queues[self.green] = max(self.queues[self.green] - 2, 0)
        for road, rate in enumerate((0.6, 0.35)):
            self.queues[road] = min(self.queues[road] + (self.np_random.random() < rate), 40)
        self.t += 1
        seen = floats(*self.queues, self.green, self.pause)
        return seen, -float(sum(self.queues)), False, self.t == 600, {}

    def rule(self):
        is_clear = self.queues[self.green] <= 1 and self.queues[1 - self.green] > 2
        return 1 - self.green if is_clear else self.green


class Dosing(gym.Env):
    """Keep a drug's concentration at its mark for two days. A dose is at most 0.02 g."""

    observation_space = spaces.Box(0, np.inf, (3,))
    action_space = spaces.Box(0.0, 0.02, (1,))

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.hour, self.gut, self.blood, self.litres = 0, 0.0, 0.0, self.np_random.uniform(30, 60)
        return floats(self.gut, self.blood, self.litres), {}

    def step(self, action):
        self.gut += float(action[0])
        absorbed, self.hour = 0.5 * self.gut, self.hour + 1
        self.gut -= absorbed
        self.blood = self.blood * self.np_random.uniform(0.8, 0.9) + absorbed / self.litres
        reward = -abs(self.blood - 5e-4)
        return floats(self.gut, self.blood, self.litres), reward, False, self.hour == 48, {}

    def rule(self):
        wanted = 2 * self.litres * (5e-4 - 0.85 * self.blood) - self.gut
        return floats(np.clip(wanted, 0, 0.02))


class Engines(gym.Env):
    """Replace a bus's engine, or pay for its growing repairs. The observation is one of 90 mileages."""

    observation_space, action_space = spaces.Discrete(90), spaces.Discrete(2)

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.month, self.mileage = 0, int(self.np_random.integers(60))
        return self.mileage, {}

    def step(self, action):
        cost, self.month = 60.0 if action else 0.4 * self.mileage, self.month + 1
        self.mileage = min(self.mileage * (1 - action) + int(self.np_random.integers(4)), 89)
        return self.mileage, -cost, False, self.month == 300, {}

    def rule(self):
        return int(self.mileage > 20)


class Rota(gym.Env):
    """Staff two desks each hour, from a forecast of their calls. Calls that wait cost more."""

    observation_space = spaces.Dict(calls=spaces.Box(0, 40, (2,)), waiting=spaces.Box(0, 99, (2,)))
    action_space = spaces.MultiDiscrete([9, 9])

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.hour, self.waiting = 0, np.zeros(2)
        return self.look(), {}

    def look(self):
        self.calls = self.np_random.uniform(2, 24, 2)
        return {"calls": floats(*self.calls), "waiting": floats(*self.waiting)}

    def step(self, action):
        self.waiting = np.clip(
            self.waiting + self.np_random.poisson(self.calls) - 4 * action, 0, 99
        )
        reward, self.hour = -float(20 * action.sum() + 8 * self.waiting.sum()), self.hour + 1
        return self.look(), reward, False, self.hour == 40, {}

    def rule(self):
        return np.clip(np.round((self.calls + self.waiting) / 4), 0, 8).astype(int)


class Adverts(gym.Env):
    """Spend any sum on two channels each month. Fame fades, and sales grow with its square root."""

    observation_space = spaces.Box(0, np.inf, (3,))
    action_space = spaces.Box(0.0, np.inf, (2,))

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.month, self.fame, self.market = 0, np.zeros(2), self.np_random.uniform(20, 60)
        return floats(self.market, *self.fame), {}

    def step(self, action):
        self.month, self.fame = self.month + 1, 0.5 * self.fame + action
        sales = self.market * (np.sqrt(self.fame) @ [1.0, 0.3]) * self.np_random.uniform(0.7, 1.3)
        return (
            floats(self.market, *self.fame),
            float(sales - action.sum()),
            False,
            self.month == 24,
            {},
        )

    def rule(self):
        return floats(*np.maximum((self.market * np.array([1.0, 0.3])) ** 2 - 0.5 * self.fame, 0))


TASKS = [Greenhouse, Bidding, Junction, Dosing, Engines, Rota, Adverts]
for task in TASKS:
    gym.register(f"{task.__name__}-v0", task)

if __name__ == "__main__":
    for name in (task.__name__ for task in TASKS):
        at_random = mean_return(name, lambda env: env.action_space.sample())
        print(f'"{name}": ({at_random:.4g}, {mean_return(name, lambda env: env.rule()):.4g}),')
