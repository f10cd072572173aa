"""Set up NumPy and torch for a block of pgrun's work, and give the caller's settings back."""

import contextlib
import sys
from collections.abc import Iterator

import numpy as np

from pgrun.system.generators import globals_preserved


@contextlib.contextmanager
def repeatable_numerics(uses_torch: bool = False) -> Iterator[None]:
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
        stack.enter_context(globals_preserved())
        yield
