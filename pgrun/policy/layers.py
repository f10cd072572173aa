"""The pieces that the built-in torch networks share."""

import functools
from collections.abc import Callable
from itertools import pairwise

from torch import nn

ACTIVATIONS: dict[str, Callable[[], nn.Module]] = {
    "relu": functools.partial(nn.ReLU, inplace=True),
    "tanh": nn.Tanh,
}


def dense_layers(sizes: list[int], activation: str) -> list[nn.Module]:
    """A linear layer and its activation, from each size to the next."""
    pairs = [(nn.Linear(*pair), ACTIVATIONS[activation]()) for pair in pairwise(sizes)]
    return [layer for pair in pairs for layer in pair]
