"""The global state that users' code shares with pgrun: random generators, variables, torch's settings."""

import contextlib
import copy
import random
import sys
from collections.abc import Callable, Iterator
from functools import partial
from types import ModuleType
from typing import Any

import numpy as np

from pgrun.kernels.randomness import USER_CALLS, derived_seed
from pgrun.plugins.digests import users_modules


def seed_globals(key: int, is_setup: bool = False) -> None:
    """From a 64-bit key. NumPy and torch share an algorithm, so each takes its own half.

    Seeding a GPU that is not yet in use is slow, so that is done only for set-up.
    """
    random.seed(key)
    np.random.seed(key & 0xFFFFFFFF)
    if torch := sys.modules.get("torch"):
        torch.default_generator.manual_seed(key >> 32)
        if is_setup or torch.cuda.is_initialized():
            torch.cuda.manual_seed_all(key)


def saved_globals() -> Callable[[], None]:
    """A function that puts every generator back as it is now."""
    restores = [
        partial(random.setstate, random.getstate()),
        partial(np.random.set_state, np.random.get_state()),
    ]
    if torch := sys.modules.get("torch"):
        restores.append(partial(torch.set_rng_state, torch.get_rng_state()))
        if torch.cuda.is_initialized():
            restores.append(partial(torch.cuda.set_rng_state_all, torch.cuda.get_rng_state_all()))

    def restore() -> None:
        for part in restores:
            part()

    return restore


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
        if (torch := sys.modules.get("torch")) and not torch.cuda.is_initialized():
            # As manual_seed left it.
            stack.callback(torch.cuda.manual_seed_all, torch.initial_seed())
        stack.callback(saved_globals())
        yield


@contextlib.contextmanager
def users_variables_preserved() -> Iterator[None]:
    """Afterwards the user's modules and classes hold what they did, as if a forked child had run."""
    modules, classes = users_modules(), [sys.modules["gymnasium"].Env]
    for kind in classes:
        classes += kind.__subclasses__()
    homes = {"__main__", *(module.__name__ for module in modules)}
    holders = [*modules, *(kind for kind in classes if kind.__module__ in homes)]
    before = [(holder, _variables_of(holder)) for holder in holders]
    copies = [
        (value, copy.copy(value))
        for _, own in before
        for value in own.values()
        if type(value) in _CONTAINERS
    ]
    try:
        yield
    finally:
        for holder, own in before:
            for name in _variables_of(holder).keys() - own.keys():
                delattr(holder, name)
            for name, value in own.items():
                setattr(holder, name, value)
        for value, earlier in copies:
            value.clear()
            _CONTAINERS[type(value)](value, earlier)


_CONTAINERS: dict[type, Any] = {list: list.extend, dict: dict.update, set: set.update}


def _variables_of(holder: object) -> dict[str, Any]:
    named = {name: value for name, value in vars(holder).items() if not name.startswith("__")}
    return {name: value for name, value in named.items() if not isinstance(value, ModuleType)}


def seed_plugin(seed: int, purpose: int, index: int = 0) -> None:
    """For a user's network, baseline or loss. Saved runs rely on torch taking the key's lower half."""
    key = derived_seed(seed, purpose, index)
    seed_globals(key >> 32 | (key & 0xFFFFFFFF) << 32, is_setup=purpose != USER_CALLS)


@contextlib.contextmanager
def repeatable_numerics(
    uses_torch: bool = False, differentiates_twice: bool = False
) -> Iterator[None]:
    """torch gets float32, gradients, and one thread: more would make sums depend on the cores."""
    with contextlib.ExitStack() as stack:
        # A run that has failed goes on computing NaNs in its row, which NumPy would warn about.
        stack.enter_context(np.errstate(all="ignore"))
        if uses_torch or "torch" in sys.modules:  # it takes a second to import
            import torch

            stack.callback(torch.set_num_threads, torch.get_num_threads())
            stack.callback(torch.set_default_dtype, torch.get_default_dtype())
            torch.set_num_threads(1)
            torch.set_default_dtype(torch.float32)
            stack.enter_context(torch.enable_grad())
            if uses_torch and differentiates_twice:  # which fused attention cannot
                from torch.nn.attention import SDPBackend, sdpa_kernel

                stack.enter_context(sdpa_kernel(SDPBackend.MATH))
        stack.enter_context(globals_preserved())
        yield
