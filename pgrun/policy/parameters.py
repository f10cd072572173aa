"""A network's parameters for every run of a population, as one matrix."""

from collections.abc import Iterable

import numpy as np
import torch
from torch import Tensor

from pgrun.state import State


class Parameters:
    """`values` is [runs, size], in the order that the kernels like, with zeros as padding.

    `columns` picks out the real parameters in torch's order, which is how checkpoints hold them.
    """

    def __init__(
        self, initial: np.ndarray, columns: np.ndarray, size: int, device: torch.device
    ) -> None:
        self._columns = torch.as_tensor(columns, device=device)
        self.values = torch.zeros(len(initial), size, device=device)
        self.expand(torch.as_tensor(initial, dtype=torch.float32), into=self.values)

    def compact(self, padded: Tensor) -> Tensor:
        return padded.index_select(1, self._columns)

    def expand(self, compact: Tensor, into: Tensor) -> None:
        into.index_copy_(1, self._columns, compact.to(into.device))

    def state(self) -> State:
        return {"parameters": self.compact(self.values)}

    def load_state(self, state: State) -> None:
        self.expand(state["parameters"], into=self.values)


@torch.no_grad()
def copy_into(parameters: Iterable[Tensor], compact: Tensor) -> None:
    """Unlike `vector_to_parameters`, this leaves each its own storage, as torch.export wants."""
    start = 0
    for parameter in parameters:
        parameter.copy_(compact[start : start + parameter.numel()].view_as(parameter))
        start += parameter.numel()
