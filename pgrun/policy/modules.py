"""The torch module that a run's settings name: `net=conv`, `net=gru` or the user's own."""

import math
from collections.abc import Iterator

import numpy as np
import torch
from torch import Tensor, nn

from pgrun.config.schema import Settings
from pgrun.envs.catalogue import EnvFacts
from pgrun.envs.observations import Image
from pgrun.kernels.randomness import POLICY_WEIGHTS
from pgrun.plugins.generators import seed_plugin
from pgrun.plugins.imports import instantiate
from pgrun.policy.torch_network import ACTIVATIONS, dense_layers

# Filters, kernel size and stride. Large images get those of DQN (Mnih et al., 2015).
_FOR_SCREENS = [(32, 8, 4), (64, 4, 2), (64, 3, 1)]
_FOR_BOARDS = [(16, 3, 1)]
_HALVING = (64, 3, 2)
_SMALLEST_SCREEN, _MOST_PLACES = 36, 128
_NARROW = 64  # the width that ordinary learning rates suit


def image_axes(shape: tuple[int, ...], channel_axis: str | None = None) -> list[int]:
    """The height's axis, the width's, then the rest, which count as channels.

    Unless `channel_axis` says, the picture is in the two neighbouring axes that are largest, and
    then most nearly square.
    """
    first = max(
        range(len(shape) - 1), key=lambda at: (min(shape[at : at + 2]), -max(shape[at : at + 2]))
    )
    if channel_axis and len(shape) > 2:
        first = len(shape) - (2 if channel_axis == "first" else 3)
    return [first, first + 1, *(axis for axis in range(len(shape)) if axis - first not in (0, 1))]


def channel_of_each_value(env: EnvFacts, channel_axis: str | None = None) -> np.ndarray:
    """Each value beside the image counts as a channel of its own."""
    shape = (image := env.image or Image(env.observation_shape)).shape
    picture = image_axes(shape, channel_axis)[:2]
    sizes = [1 if axis in picture else size for axis, size in enumerate(shape)]
    of_image = np.broadcast_to(np.arange(math.prod(sizes)).reshape(sizes), shape).ravel()
    beside = math.prod(sizes) + np.arange(env.observation_size - len(of_image))
    return np.insert(beside, image.start, of_image)


class Conv(nn.Module):
    """Convolutions, then dense layers of the sizes in `hidden`. The last one's values are the features."""

    scale: Tensor | None

    def __init__(
        self,
        image: Image,
        other_values: int,
        num_outputs: int,
        hidden: list[int],
        activation: str,
        scale: float | None,
        channel_axis: str | None = None,
    ) -> None:
        super().__init__()
        self.image, shape = image, image.shape
        axes = image_axes(shape, channel_axis)
        self.axes = [0, *(axis + 1 for axis in axes)]
        # A buffer is saved with the weights, which were trained for this scale.
        self.register_buffer("scale", None if scale is None else torch.tensor(float(scale)))
        height, width, *rest = (shape[axis] for axis in axes)
        self.image_shape = height, width, math.prod(rest)
        layers = list(_convolutions(*self.image_shape))
        dense = dense_layers([layers[-1][1], *hidden], activation)
        # Adam moves every weight by about the same amount, so a layer with thousands of inputs would
        # change far faster than a narrow one. Larger weights slow it down, and the normalisation
        # after it takes their size out again. The head's inputs shrink for the same reason.
        dense.insert(1, nn.LayerNorm(hidden[0]))
        with torch.no_grad():
            for parameter in dense[0].parameters():
                parameter.mul_(max(layers[-1][1] / _NARROW, 1) ** 0.5)
        self.head_gain = min(_NARROW / hidden[-1], 1)
        self.convolutions = nn.Sequential(
            *(part for layer, _ in layers for part in (layer, ACTIVATIONS[activation]()))
        )
        self.beside = nn.Linear(other_values, hidden[0]) if other_values else None
        self.dense, self.head = nn.Sequential(*dense), nn.Linear(hidden[-1], num_outputs)
        self.convolutions.to(memory_format=torch.channels_last)  # type: ignore[call-overload]

    def pictures(self, flat: Tensor) -> Tensor:
        """[batch, channels, height, width]. In memory the channels are last, which convolves fastest."""
        images = flat[:, self.image.columns].unflatten(1, self.image.shape).permute(self.axes)
        return images.reshape(-1, *self.image_shape).contiguous().permute(0, 3, 1, 2)

    def forward(self, observations: Tensor) -> tuple[Tensor, Tensor]:
        flat, columns = observations.flatten(1), self.image.columns
        images = self.pictures(flat)
        maps = self.convolutions(images if self.scale is None else images * self.scale)
        features = maps.permute(0, 2, 3, 1).flatten(1)
        for layer in self.dense:
            features = layer(features)
            # The other values join after the normalisation, where the image's thousands cannot drown them.
            if self.beside and isinstance(layer, nn.LayerNorm):
                others = torch.cat([flat[:, : columns.start], flat[:, columns.stop :]], 1)
                features = features + self.beside(others)
        return self.head(features * self.head_gain), features


def _convolutions(height: int, width: int, channels: int) -> Iterator[tuple[nn.Conv2d, int]]:
    """Each layer, and how many values it gives."""
    is_screen = min(height, width) >= _SMALLEST_SCREEN
    plan = list(_FOR_SCREENS if is_screen else _FOR_BOARDS)
    while plan or height * width > _MOST_PLACES:
        filters, kernel, stride = plan.pop(0) if plan else _HALVING
        # A board keeps its size. Otherwise, pad just enough that no row or column goes unseen.
        above, beside = (
            ((kernel - size) % stride + 1) // 2 if is_screen and size >= kernel else 1
            for size in (height, width)
        )
        height = (height + 2 * above - kernel) // stride + 1
        width = (width + 2 * beside - kernel) // stride + 1
        yield (
            nn.Conv2d(channels, filters, kernel, stride, (above, beside)),
            filters * height * width,
        )
        channels = filters


class Gru(nn.Module):
    """A gated recurrent unit (Cho et al., 2014).

    The last of `hidden` is the size of the memory. Any others are dense layers before it.
    """

    def __init__(
        self, input_size: int, num_outputs: int, hidden: list[int], activation: str
    ) -> None:
        super().__init__()
        *sizes, self.memory_size = input_size, *hidden
        self.before = nn.Sequential(*dense_layers(sizes, activation))
        self.cell = nn.GRUCell(sizes[-1], self.memory_size)
        self.head = nn.Linear(self.memory_size, num_outputs)

    def forward(self, observations: Tensor, memory: Tensor) -> tuple[Tensor, Tensor]:
        memory = self.cell(self.before(observations.flatten(1)), memory)
        return self.head(memory), memory


def make_module(settings: Settings, env: EnvFacts) -> nn.Module:
    net, outputs = settings.net, env.actions.outputs
    seed_plugin(settings.seed, POLICY_WEIGHTS)
    if net.target:
        return instantiate(net, env.observation_shape, outputs)
    module: Gru | Conv
    if net.name == "gru":
        module = Gru(env.observation_size, outputs, net.hidden, net.activation)
    else:
        image = env.image or Image(env.observation_shape)
        raw_scale = 1 / 255 if image.has_bytes or env.observation_dtype == np.uint8 else 1
        scale = None if settings.normalize_observations else raw_scale
        others = env.observation_size - math.prod(image.shape)
        module = Conv(image, others, outputs, net.hidden, net.activation, scale, net.channel_axis)
    with torch.no_grad():
        for parameter in module.head.parameters():
            parameter.mul_(settings.init.output_scale)
        if settings.init.bias is not None:
            module.head.bias.copy_(torch.tensor(settings.init.bias))
    return module
