"""A small convolutional policy for a one-channel image, such as Catch's board.

pgrun env=gym env.id=catch:Catch-v0 net._target_=conv_net.ConvNet +net.channels=8 steps=30000
"""

from torch import Tensor, nn


class ConvNet(nn.Module):
    def __init__(
        self, observation_shape: tuple[int, int], num_outputs: int, channels: int = 16
    ) -> None:
        super().__init__()
        height, width = observation_shape
        self.features = nn.Conv2d(1, channels, kernel_size=3, padding=1)
        self.head = nn.Linear(channels * height * width, num_outputs)

    def forward(self, images: Tensor) -> Tensor:
        return self.head(self.features(images[:, None]).relu().flatten(1))
