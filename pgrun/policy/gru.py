"""`net=gru`: a policy that remembers, with a gated recurrent unit (Cho et al., 2014)."""

from torch import Tensor, nn

from pgrun.policy.layers import dense_layers


class Gru(nn.Module):
    """The last of `hidden` is the size of the memory. Any others are dense layers before it."""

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
