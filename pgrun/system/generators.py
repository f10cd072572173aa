"""The global random generators of Python, NumPy and torch, from which users' code often draws."""

import contextlib
import random
import sys
from collections.abc import Iterator

import numpy as np

from pgrun.kernels.randomness import derived_seed


def seed_globals(key: int) -> None:
    """From a 64-bit key. NumPy and torch share an algorithm, so each takes its own half."""
    random.seed(key)
    np.random.seed(key & 0xFFFFFFFF)
    if torch := sys.modules.get("torch"):
        torch.default_generator.manual_seed(key >> 32)


def drew_since_seeding(key: int) -> bool:
    """Whether anything has drawn since `seed_globals(key)`."""

    def next_draws() -> tuple[float, ...]:
        torch = sys.modules.get("torch")
        return random.random(), np.random.random(), torch.rand(()).item() if torch else 0.0

    now = next_draws()
    seed_globals(key)
    return now != next_draws()


@contextlib.contextmanager
def globals_preserved() -> Iterator[None]:
    """Meanwhile, a NumPy generator made without a seed takes one from Python's, and so repeats."""
    with contextlib.ExitStack() as stack:
        seeding = vars(np.random.bit_generator)
        stack.callback(seeding.update, randbits=seeding["randbits"])
        seeding["randbits"] = random.getrandbits
        stack.callback(random.setstate, random.getstate())
        stack.callback(np.random.set_state, np.random.get_state())
        if torch := sys.modules.get("torch"):
            stack.callback(torch.set_rng_state, torch.get_rng_state())
        yield


def seed_plugin(seed: int, purpose: int, index: int = 0) -> None:
    """For a user's network, baseline or loss. Saved runs rely on torch taking the key's lower half."""
    key = derived_seed(seed, purpose, index)
    seed_globals(key >> 32 | (key & 0xFFFFFFFF) << 32)
