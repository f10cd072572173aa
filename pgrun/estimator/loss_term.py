"""A user's own loss term, for a population of one. docs/extending.md gives its interface."""

import dataclasses
from typing import Self

import numpy as np
import torch
from torch import Tensor

from pgrun.config.schema import Settings
from pgrun.envs.actions import Actions
from pgrun.estimator.steps import ScoredSteps, Steps, steps_of
from pgrun.estimator.user_objects import UserObject
from pgrun.kernels.each import Layout
from pgrun.policy.torch_distribution import Distribution
from pgrun.rollout.batch import Batch
from pgrun.updates.objective import Objective


class LossTerm(UserObject):
    def __init__(self, settings: Settings, device: str) -> None:
        super().__init__(settings.loss, settings.seed, device)
        self._settings = settings

    def added_to(
        self, objective: Objective, space: Actions, batch: Batch, returns: np.ndarray
    ) -> Objective:
        steps = steps_of(batch, returns, self._settings, self.device)
        return _WithLossTerm(**vars(objective), term=self, space=space, steps=steps)


@dataclasses.dataclass(kw_only=True)
class _WithLossTerm(Objective):
    """Autograd takes the term as far as the network's outputs, where it joins the other slopes."""

    term: LossTerm
    space: Actions
    steps: Steps

    @property
    def is_compiled(self) -> bool:
        return False

    def _loss(self, outputs: np.ndarray) -> tuple[Tensor, list[Tensor]]:
        """And what it is a function of: the outputs, and the parameters."""
        network, device = self.network, self.term.device
        leaves = [
            torch.tensor(values, device=device).requires_grad_()
            for values in (outputs, network.parameters[0, network.columns])
        ]
        allowed = torch.tensor(self.terms.allowed, device=device)
        distribution = Distribution(self.space, leaves[0], allowed if allowed.numel() else None)
        scored = ScoredSteps(
            **vars(self.steps),
            weights=torch.tensor(self.terms.weights, device=device),
            log_probs=distribution.log_prob(self.steps.actions),
            entropy=distribution.entropy(),
            outputs=leaves[0][:, : self.space.outputs],
            parameters=leaves[1],
        )
        if (share := float(self.terms.num_episodes[0])) != scored.num_episodes:
            scored = dataclasses.replace(scored, num_episodes=share)
        return torch.as_tensor(self.term.call("__call__", scored)), leaves

    def extra_loss(self, outputs: np.ndarray) -> float:
        return self._loss(outputs)[0].item()

    def gradient(self, outputs: np.ndarray) -> np.ndarray:
        loss, leaves = self._loss(outputs)
        self.latest_extra_loss = loss.item()
        if not loss.requires_grad:
            return super().gradient(outputs)
        by_output, by_parameter = torch.autograd.grad(loss, leaves, materialize_grads=True)
        slopes = self.slopes(outputs) - by_output.cpu().numpy()
        gradient = self.network.vjp(self.inputs, self.layout, slopes)
        gradient[0, self.network.columns] -= by_parameter.cpu().numpy()
        return gradient

    def select(self, steps: np.ndarray, layout: Layout) -> Self:
        rows = torch.as_tensor(steps, device=self.term.device)
        chosen = {k: v[rows] if isinstance(v, Tensor) else v for k, v in vars(self.steps).items()}
        return dataclasses.replace(super().select(steps, layout), steps=Steps(**chosen))  # type: ignore[arg-type]
