"""Adam and SGD for a whole population, with a learning rate and a step count for each run.

torch's optimisers keep one of each for a tensor. Only exactly rounded operations appear here (no
`lerp`, `addcmul` or `alpha=`), so a run's update does not depend on its row.
"""

import numpy as np
import torch
from torch import Tensor

from pgrun.policy.parameters import Parameters
from pgrun.state import State

_BETAS, _EPSILON = (0.9, 0.999), 1e-8


class Sgd:
    def __init__(self, parameters: Parameters) -> None:
        self.parameters = parameters

    def step(self, gradient: Tensor, rates: np.ndarray) -> None:
        """Descend `gradient` [runs, size]. A run whose rate is 0 is left exactly as it was."""
        self.parameters.values.sub_(gradient * self._column(rates))

    def _column(self, per_run: np.ndarray) -> Tensor:
        column = per_run.astype(np.float32)[:, None]
        return torch.as_tensor(column, device=self.parameters.values.device)

    def state(self) -> State:
        return {}

    def load_state(self, state: State) -> None:
        pass


class Adam(Sgd):
    def __init__(self, parameters: Parameters) -> None:
        super().__init__(parameters)
        self._moments = parameters.values.new_zeros(2, *parameters.values.shape)
        self._first, self._second = self._moments
        # Each run's beta^steps, kept as a running product because `pow` is not exactly rounded.
        self._decayed = np.ones((2, len(parameters.values)))
        self._betas = np.array(_BETAS)[:, None]

    def step(self, gradient: Tensor, rates: np.ndarray) -> None:
        moving = rates != 0
        betas = np.where(moving, self._betas, 1.0)
        self._decayed *= betas
        first_weight, second_weight = np.maximum(1 - self._decayed, 1e-300)
        root = np.sqrt(second_weight)
        factors = np.array(
            [*betas, *(1 - betas), rates * root / first_weight, _EPSILON * root + ~moving]
        )
        beta1, beta2, rest1, rest2, size, epsilon = torch.as_tensor(
            factors.astype(np.float32)[:, :, None], device=gradient.device
        )
        work = gradient * rest1
        self._first.mul_(beta1).add_(work)
        self._second.mul_(beta2).add_(torch.mul(gradient, rest2, out=work).mul_(gradient))
        torch.sqrt(self._second, out=work).add_(epsilon)
        self.parameters.values.sub_(torch.div(self._first, work, out=work).mul_(size))

    def state(self) -> State:
        return {
            "first_moment": self.parameters.compact(self._first),
            "second_moment": self.parameters.compact(self._second),
            "beta_powers": torch.from_numpy(self._decayed.T.copy()),
        }

    def load_state(self, state: State) -> None:
        self.parameters.expand(state["first_moment"], into=self._first)
        self.parameters.expand(state["second_moment"], into=self._second)
        self._decayed[:] = state["beta_powers"].numpy().T


OPTIMISERS = {"adam": Adam, "sgd": Sgd}


def norms(gradient: Tensor) -> np.ndarray:
    """[runs]: each run's Euclidean norm. NumPy sums a row the same way wherever the row lies."""
    if gradient.is_cpu:
        return np.sqrt(np.square(gradient.numpy()).sum(1)).astype(np.float64)
    return torch.linalg.vector_norm(gradient, dim=1).double().cpu().numpy()


def clipped(gradient: Tensor, lengths: np.ndarray, limits: np.ndarray) -> Tensor:
    """Shorten each run's gradient to at most its limit."""
    factors = (limits / np.maximum(lengths, limits)).astype(np.float32)
    return gradient * torch.as_tensor(factors[:, None], device=gradient.device)
