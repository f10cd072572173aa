"""The pieces that the built-in torch networks share."""

from itertools import pairwise

from torch import nn

ACTIVATIONS = {"relu": nn.ReLU, "tanh": nn.Tanh}


def dense_layers(sizes: list[int], activation: str) -> list[nn.Module]:
    """A linear layer and its activation, from each size to the next."""
    pairs = [(nn.Linear(*pair), ACTIVATIONS[activation]()) for pair in pairwise(sizes)]
    return [layer for pair in pairs for layer in pair]
