"""A user's own loss term, for a population of one. docs/extending.md gives its interface."""

import dataclasses
from typing import Self

import numpy as np
import torch

from pgrun.envs.actions import Actions
from pgrun.estimator.steps import ScoredSteps, steps_of
from pgrun.estimator.user_objects import UserObject
from pgrun.kernels.each import Layout, take
from pgrun.policy.policy import Policy
from pgrun.policy.torch_distribution import Distribution
from pgrun.rollout.batch import Batch
from pgrun.updates.objective import Objective


class LossTerm(UserObject):
    latest = 0.0

    def added_to(self, objective: Objective, policy: Policy, batch: Batch) -> Objective:
        return _WithLossTerm(**vars(objective), term=self, space=policy.actions, batch=batch)


@dataclasses.dataclass
class _WithLossTerm(Objective):
    """Autograd takes the term as far as the network's outputs, where it joins the other slopes."""

    term: LossTerm
    space: Actions
    batch: Batch

    @property
    def is_compiled(self) -> bool:
        return False

    def gradient(self, outputs: np.ndarray) -> np.ndarray:
        network, device = self.network, self.term.device
        leaves = [
            torch.tensor(values, device=device).requires_grad_()
            for values in (outputs, network.parameters[0, network.columns])
        ]
        steps, allowed = (
            steps_of(self.batch, device),
            torch.tensor(self.batch.allowed, device=device),
        )
        distribution = Distribution(self.space, leaves[0], allowed if allowed.numel() else None)
        scored = ScoredSteps(
            **vars(steps),
            weights=torch.tensor(self.terms.weights, device=device),
            log_probs=distribution.log_prob(steps.actions),
            entropy=distribution.entropy(),
            outputs=leaves[0][:, : self.space.outputs],
            parameters=leaves[1],
        )
        loss = torch.as_tensor(self.term.call("__call__", scored))
        self.term.latest = loss.item()
        if not loss.requires_grad:
            return super().gradient(outputs)
        by_output, by_parameter = torch.autograd.grad(loss, leaves, materialize_grads=True)
        slopes = self.slopes(outputs) - by_output.cpu().numpy()
        gradient = network.vjp(self.inputs, self.layout, slopes)
        gradient[0, network.columns] -= by_parameter.cpu().numpy()
        return gradient

    def select(self, steps: np.ndarray, layout: Layout) -> Self:
        batch = take(self.batch, steps)._replace(lengths=layout.lengths, counts=layout.counts)
        return dataclasses.replace(super().select(steps, layout), batch=batch)
