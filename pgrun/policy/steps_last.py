"""The layout in which networks give their outputs: [size, steps], padded to whole SIMD vectors.

torch is many times faster along a long last axis. It also rounds leftover elements differently from
those in whole vectors, so without the padding a run's last bits would depend on its neighbours.
"""

import numpy as np
import torch
from torch import Tensor
from torch.nn.functional import pad


def padded_steps(steps: int) -> int:
    return steps + -steps % 64


def steps_last(values: Tensor) -> Tensor:
    """From [steps, size]. The padding is zeros."""
    steps, size = values.shape
    if values.requires_grad or not values.is_cpu:
        return pad(values.T, (0, padded_steps(steps) - steps))
    array = values.numpy()  # NumPy does this in a third of the time
    table = np.zeros((size, padded_steps(steps)), array.dtype)
    table[:, :steps] = array.T
    return torch.from_numpy(table)
