"""Small environments and networks whose right answers are known."""

import os
import signal
from typing import ClassVar

import gymnasium as gym
import numpy as np
import torch
from gymnasium import spaces
from torch import nn

from pgrun.envs import Dynamics, normal, register

# A deterministic process of three states. NEXT is -1 where the episode terminates.
NEXT = np.array([[1, 2], [2, -1], [-1, 0]])
REWARD = np.array([[1.0, -0.5], [0.25, 2.0], [3.0, 0.5]])
LIMIT = 3


def start_at_zero(state, rng):
    state[0] = 0


def chain_step(state, action, rng):
    here, choice = int(state[0]), int(action[0])
    state[0] = max(NEXT[here, choice], 0)
    return REWARD[here, choice], NEXT[here, choice] < 0


def one_hot(state, observation):
    observation[int(state[0])] = 1


register(
    "Chain-v0",
    Dynamics(start_at_zero, chain_step, one_hot, 1),
    spaces.Box(0, 1, (3,)),
    spaces.Discrete(2),
    max_episode_steps=LIMIT,
)

TARGET = (0.5, -1.0)


def aim_step(state, action, rng):
    return -((action[0] - TARGET[0]) ** 2) - (action[1] - TARGET[1]) ** 2 + 0.1 * normal(rng), True


register(
    "Aim-v0",
    Dynamics(start_at_zero, aim_step, one_hot, 1),
    spaces.Box(0, 1, (1,)),
    spaces.Box(-np.inf, np.inf, (2,)),
)

SPACES = {
    "discrete": spaces.Discrete(3, start=-1),
    "box": spaces.Box(
        np.array([2, -np.inf, 5, -np.inf]), np.array([10, np.inf, np.inf, -3]), dtype=np.float64
    ),
    "image": spaces.Box(0, 255, (2, 3, 1), np.uint8),
    "scalar": spaces.Box(-1, 1, ()),
    "multi_discrete": spaces.MultiDiscrete([[2, 3], [4, 2]], start=[[0, 1], [-2, 0]]),
    "multi_binary": spaces.MultiBinary([2, 2]),
    "nested": spaces.Dict(
        push=spaces.Box(-1, 3, (2,)),
        rest=spaces.Tuple([spaces.Discrete(2), spaces.MultiBinary(2), spaces.Box(0, 1, (1,))]),
    ),
    "text": spaces.Sequence(spaces.Discrete(2)),
}


class Spy(gym.Env):
    """Remembers what it was given, and checks that each action is in its space."""

    actions: ClassVar[list] = []
    seeds: ClassVar[list] = []

    def __init__(self, sees="scalar", does="discrete", length=4):
        self.observation_space, self.action_space, self.length = SPACES[sees], SPACES[does], length

    def reset(self, *, seed=None, options=None):
        self.seeds.append(seed)
        self.observation_space.seed(seed)
        self.t = 0
        return self.observation_space.sample(), {}

    def step(self, action):
        assert self.action_space.contains(action), action
        self.actions.append(action)
        self.t += 1
        return self.observation_space.sample(), 1.0, self.t == self.length, False, {}


class Counter(gym.Env):
    """Counts its steps in the one array that it keeps returning. Can be made to misbehave."""

    observation_space, action_space = spaces.Box(-np.inf, np.inf, (1,)), spaces.Discrete(2)

    def __init__(self, length=3, fault=None, at=20, only_seed=None):
        self.length, self.fault, self.at, self.episodes = length, fault, at, 0
        self.count, self.only_seed = np.zeros(1, np.float32), only_seed

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.episodes += 1
        self.is_faulty = (
            self.episodes == self.at if self.only_seed is None else seed == self.only_seed
        )
        self.count[0] = 0
        return self.count, {}

    def step(self, action):
        self.count += 1
        fault = self.fault if self.is_faulty else None
        if fault == "exception":
            raise ZeroDivisionError("the toy broke")
        if fault == "crash":
            os.kill(os.getpid(), getattr(signal, "SIGKILL", signal.SIGTERM))
        observation = np.full(1, np.inf) if fault == "observation" else self.count
        reward = np.nan if fault == "reward" else float(action)
        return observation, reward, self.count[0] == self.length, False, {}


class Cue(gym.Env):
    """Pays for the action that the observation names, in whatever units it is given."""

    observation_space, action_space = spaces.Box(-np.inf, np.inf, (1,)), spaces.Discrete(2)

    def __init__(self, unit=1.0, pay=1.0):
        self.unit, self.pay = unit, pay

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        return self._draw(), {}

    def _draw(self):
        self.cue = int(self.np_random.random() < 0.5)
        return np.array([(5 + self.cue) * self.unit], np.float32)

    def step(self, action):
        reward = self.pay * (action == self.cue)
        return self._draw(), reward, False, False, {}


gym.register("Spy-v0", Spy)
gym.register("Counter-v0", Counter)
gym.register("Cue-v0", Cue, max_episode_steps=5)


class NoisyNet(nn.Sequential):
    def __init__(self, observation_shape, num_outputs):
        layers = (
            nn.Linear(observation_shape[0], 8),
            nn.BatchNorm1d(8),
            nn.Dropout(0.5),
            nn.Linear(8, num_outputs),
        )
        super().__init__(*layers)


class FlakyLoss:
    """Draws random numbers, lowers its optimiser's rate, and raises once if a file says so."""

    def __init__(self):
        self.weight = torch.ones(1, requires_grad=True)
        self.optimiser = torch.optim.SGD([self.weight], lr=1.0)

    def __call__(self, steps):
        (group,) = self.optimiser.param_groups
        if group["lr"] < 0.7 and os.path.exists("fail"):
            os.remove("fail")
            raise OSError("a passing fault")
        group["lr"] *= 0.9
        return group["lr"] * (steps.outputs * torch.randn_like(steps.outputs)).sum()


class TimeSpy:
    times: ClassVar[list] = []

    def __call__(self, steps):
        self.times.append(steps.t.tolist())
        return 0.0
