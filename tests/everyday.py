"""Environments with the habits of those that people write. None is registered."""

import multiprocessing
import os
import random
import signal
import sys
import time
from typing import ClassVar

import gymnasium as gym
import numpy as np
from gymnasium import spaces


class Base(gym.Env):
    """Three steps of nothing. Subclasses choose the reward."""

    observation_space, action_space = spaces.Box(-9, 9, (1,)), spaces.Discrete(2)

    def __init__(self, length=3):
        self.length, self.resets = length, 0

    def reset(self, *, seed=None, options=None):
        self.t, self.resets = 0, self.resets + 1
        return self.seen(), self.extras()

    def step(self, action):
        reward = self.reward(action)
        self.t += 1
        return self.seen(), reward, self.t == self.length, False, self.extras()

    def seen(self):
        return np.ones(1, np.float32)

    def extras(self):
        return {}

    def reward(self, action):
        return float(action)


def base_factory(length=2):
    return Base(length)


class Noisy(Base):
    """Pays a draw from one source, plus another that was made with the environment."""

    def __init__(self, source):
        super().__init__()
        self.source = source
        self.offset = (
            self.draw() if source in ("numpy", "python", "unseeded", "default_rng") else 0.0
        )

    def draw(self):
        if self.source == "torch":
            return sys.modules["torch"].rand(1, dtype=float).item()
        return {
            "numpy": np.random.random,
            "python": random.random,
            "space": lambda: float(self.observation_space.sample()[0]),
            "default_rng": lambda: np.random.default_rng().random(),
            "unseeded": lambda: self.np_random.random(),
        }[self.source]()

    def reward(self, action):
        return self.offset + self.draw()


class Rows(Base):
    """Each episode is the next row of a table, and pays its number."""

    def reward(self, action):
        return self.resets if self.t == 0 else 0


NUMBERS = iter(range(1, 10**6))


class SharedRows(Base):
    """Its place in the table belongs to the module."""

    def reward(self, action):
        return next(NUMBERS) if self.t == 0 else 0


class Swallows(Base):
    def reward(self, action):
        try:
            if self.resets == 30 and self.t == 0:
                open("hanging", "w").close()
                time.sleep(600)
        except BaseException:
            return -99
        return 0


def short_mountain_car():
    return gym.make("MountainCar-v0")


class SavedRows(Rows):
    def __init__(self, unsavable=False):
        super().__init__()
        self.unsavable = unsavable

    def state_dict(self):
        return {"resets": self.resets, "other": print if self.unsavable else np.arange(2)}

    def load_state_dict(self, state):
        self.resets = state["resets"]

    def reward(self, action):
        if self.resets == 20 and os.path.exists("fail"):
            os.remove("fail")
            raise OSError("a passing fault")
        return super().reward(action)


class Bonus(gym.Wrapper):
    """Adds the steps that it has ever seen to each reward."""

    steps = 0

    def step(self, action):
        seen, reward, *rest = self.env.step(action)
        self.steps += 1
        return seen, reward + self.steps, *rest

    def state_dict(self):
        return self.steps

    def load_state_dict(self, steps):
        self.steps = steps


class PaysAtTheEnd(Base):
    def reward(self, action):
        return self.t + 1 == self.length


class Exclusive(Base):
    def __init__(self):
        import fcntl

        super().__init__()
        self.file = open("exclusive.lock", "w")  # noqa: SIM115
        fcntl.flock(self.file, fcntl.LOCK_EX | fcntl.LOCK_NB)

    def close(self):
        self.file.close()


class Misbehaves(Base):
    """From its 30th episode on, and with `only_workers` only in a child process."""

    def __init__(self, how, only_workers=False):
        super().__init__()
        self.how, self.only_workers = how, only_workers

    def reward(self, action):
        time.sleep(0.002 * self.only_workers)  # slow enough to be worth sharing
        if self.resets < 30 or (self.only_workers and not multiprocessing.parent_process()):
            return 0.0
        if self.how == "exit":
            sys.exit()
        if self.how == "crash":
            if not os.fork():  # an orphan that holds every pipe
                time.sleep(20)
                os._exit(0)
            os.kill(os.getpid(), signal.SIGKILL)
        open("hanging", "w").close()
        time.sleep(600)


def only(option):
    return np.arange(3) == option % 3


class Masked(Base):
    """Each step has one allowed action, and any other costs 1."""

    action_space = spaces.Discrete(3)

    def reward(self, action):
        return -float(action != self.t % 3)


class MaskInInfo(Masked):
    def extras(self):
        return {"action_mask": only(self.t)}


class MaskByMethod(Masked):
    def action_masks(self):
        return only(self.t).tolist()


class MaskInDict(Masked):
    observation_space = spaces.Dict(seen=Base.observation_space, action_mask=spaces.Box(0, 1, (3,)))

    def seen(self):
        return {"seen": super().seen(), "action_mask": only(self.t).astype(np.float32)}


class NestedMask(Base):
    """The space sorts its keys, and the mask does not."""

    action_space = spaces.Dict({
        "z": spaces.Discrete(3),
        "push": spaces.Box(-1, 1, (1,)),
        "a": spaces.Tuple([spaces.Box(0, 1, (1,)), spaces.Dict({"y": spaces.Discrete(3), "b": spaces.MultiDiscrete([3, 2])})]),
    })  # fmt: skip

    def extras(self):
        inner = {"y": only(1), "b": [only(2), np.array([1, 0])]}
        return {"action_mask": {"z": only(0), "a": [None, inner]}}

    def reward(self, action):
        inner = action["a"][1]
        return -float([action["z"], inner["y"], *inner["b"]] != [0, 1, 2, 0])


class NeedsGrad(Base):
    def seen(self):
        return sys.modules["torch"].ones(1, requires_grad=True) * 2

    def reward(self, action):
        return self.seen().sum() * action


class NoInfo(Base):
    def reset(self, *, seed=None, options=None):
        return super().reset()[0]


class OldReset(Base):
    def reset(self):
        return super().reset()[0]


class OldStep(Base):
    def step(self, action):
        return super().step(action)[:4]


class Sentence(spaces.Space):
    pass


class WithWords(Base):
    observation_space = spaces.Dict(image=Base.observation_space, mission=Sentence())

    def seen(self):
        return {"image": super().seen(), "mission": "go"}


class Shifted(gym.ObservationWrapper):
    given: ClassVar[list] = []

    def __init__(self, env, by, name=None):
        super().__init__(env)
        self.given.append((by, name))

    def observation(self, observation):
        return observation


def normalised_cartpole():
    return gym.wrappers.NormalizeObservation(gym.make("CartPole-v1"))
