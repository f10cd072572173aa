"""A policy with a memory of your own design: here an LSTM.

pgrun env=cartpole_positions net._target_=memory_net.Lstm
"""

import torch
from torch import Tensor, nn


class Lstm(nn.Module):
    def __init__(self, observation_shape: tuple[int], num_outputs: int, units: int = 32) -> None:
        super().__init__()
        self.memory_size = 2 * units  # the hidden state and the cell state, side by side
        self.cell = nn.LSTMCell(observation_shape[0], units)
        self.head = nn.Linear(units, num_outputs)

    def forward(self, observations: Tensor, memory: Tensor) -> tuple[Tensor, Tensor]:
        hidden, cell = self.cell(observations, memory.chunk(2, dim=1))
        return self.head(hidden), torch.cat([hidden, cell], dim=1)
