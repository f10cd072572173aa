"""Small tasks in awkward shapes, and with the mistakes that people make."""

import random

import gymnasium as gym
import numpy as np
from gymnasium import spaces


class Lift(gym.Env):
    """Take a lift to the floor that was called, within 20 steps. `bug` names one mistake."""

    observation_space, action_space = spaces.Box(-30, 30, (2,)), spaces.Discrete(3)
    clock = trips = 0

    def __init__(self, bug=None, speed=1):
        self.bug, self.speed = bug, speed

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        rng = random.SystemRandom() if self.bug == "unseeded" else self.np_random
        self.floor, self.call = 0, rng.choice([-1, 1]) * rng.uniform(2, 3)
        self.clock *= self.bug == "clock"
        self.trips += 1
        return self.panel(), {}

    def panel(self):
        floor = 0 if self.bug == "frozen" else self.floor
        floor = np.nan if self.bug == "void" and self.floor == 2 else floor
        return np.float32([floor, 0 if self.bug == "blind" else self.call])

    def step(self, action):
        self.floor, self.clock = self.floor + self.speed * (action - 1), self.clock + 1
        reward, ended = -abs(self.floor - self.call), False
        if self.bug == "unpaid":
            reward = 0.0
        elif self.bug == "exit":
            reward, ended = -1.0, self.floor > 3
        elif self.bug == "wear":
            reward -= self.trips
        elif self.bug == "crash" and self.floor == 2:
            raise KeyError("no such floor")
        return self.panel(), reward, ended, self.clock >= 20, {}


class SlowLift(Lift):
    def __init__(self):
        super().__init__(speed=0.9)


class OtherDice(Lift):
    """The same task, from other random numbers."""

    def reset(self, *, seed=None, options=None):
        return super().reset(seed=None if seed is None else seed + 1)


class OneCall(Lift):
    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.call = 2.5
        return self.panel(), {}


class LateCall(OneCall):
    def step(self, action):
        self.call += 0.01 * (self.clock == 6)
        return super().step(action)


class Dose(gym.Env):
    """Give the patient's weight, 1 to 3, times `unit`. The return is 0 at best, and −20 for no dose."""

    observation_space = spaces.Box(1, 3, (1,))

    def __init__(self, unit=1.0, low=0.0, high=4.0, length=10):
        self.unit, self.length = unit, length
        self.action_space = spaces.Box(low, high, (1,))

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.left = self.length
        return self.patient(), {}

    def patient(self):
        self.weight = self.np_random.uniform(1, 3)
        return np.float32([self.weight])

    def step(self, action):
        miss, self.left = abs(float(action[0]) / self.unit - self.weight), self.left - 1
        return self.patient(), -10 * miss / self.length, False, not self.left, {}


class Lockers(gym.Env):
    """Each of `count` lockers, numbered from 5, opens with its own key. Only four are ever asked for."""

    action_space = spaces.Discrete(3)

    def __init__(self, count=4):
        self.observation_space = spaces.Discrete(count, start=5)

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.locker = 4 + int(self.observation_space.n) - int(self.np_random.integers(4))
        return self.locker, {}

    def step(self, action):
        return self.locker, float(action == self.locker % 3), True, False, {}


class Signpost(gym.Env):
    """Go to the lit side of the picture, unless the sign says to go to the other."""

    observation_space = spaces.Dict(
        sign=spaces.Discrete(2), view=spaces.Box(0, 255, (6, 8, 3), np.uint8)
    )
    action_space = spaces.Discrete(2)

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        side, sign, row = self.np_random.integers([2, 2, 6])
        view = np.zeros((6, 8, 3), np.uint8)
        view[row, 1 + 5 * side] = 255
        self.way, self.seen = side != sign, {"sign": sign, "view": view}
        return self.seen, {}

    def step(self, action):
        return self.seen, float(action == self.way), True, False, {}
