"""A user's own baseline, weights and loss term, for one run. docs/extending.md gives their interfaces."""

import dataclasses
from typing import Self

import numpy as np
import torch
from torch import Tensor

from pgrun.config.schema import Settings
from pgrun.envs.actions import Actions
from pgrun.estimator.baselines.base import Baseline, Context, Metrics
from pgrun.estimator.steps import ScoredSteps, Steps, per_step, steps_of
from pgrun.kernels.each import Layout
from pgrun.plugins.objects import UserObject
from pgrun.policy.torch_distribution import Distribution
from pgrun.rollout.batch import Batch
from pgrun.updates.objective import Objective


class UserBaseline(Baseline):
    def __init__(self, context: Context) -> None:
        super().__init__(context)
        (run,) = context.runs
        self._name = run.baseline.target
        self._user = UserObject(
            run.baseline, run.seed, context.backend.device, context.policy.observation_size
        )
        self.parts = {"user": self._user}

    def _steps(self, batch: Batch, returns: np.ndarray) -> Steps:
        return steps_of(batch, returns, self.context.runs[0], self._user.device)

    def predict(self, batch: Batch, returns: np.ndarray) -> np.ndarray:
        with torch.no_grad():
            values = self._user.call("predict", self._steps(batch, returns))
        return per_step(values, returns, f"{self._name}.predict")

    def fit(self, batch: Batch, returns: np.ndarray) -> Metrics:
        user, metrics = self._user, None
        if hasattr(user.instance, "fit"):
            steps = self._steps(batch, returns)
            metrics = user.call("fit", steps, steps.returns)
        user.next_batch()
        return {str(k): np.array([torch.as_tensor(v).item()]) for k, v in (metrics or {}).items()}


class UserWeights(UserObject):
    def __init__(self, settings: Settings, device: str) -> None:
        super().__init__(settings.weights, settings.seed, device)
        self._settings = settings

    def __call__(self, batch: Batch, returns: np.ndarray, baseline: np.ndarray) -> np.ndarray:
        steps = steps_of(batch, returns, self._settings, self.device)
        weights = self.call("__call__", steps, torch.tensor(baseline, device=self.device))
        return per_step(weights, returns, str(self._settings.weights.target))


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
