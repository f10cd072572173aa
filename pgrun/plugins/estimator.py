"""A user's own baseline, weights and loss term, for one run. docs/extending.md gives their interfaces."""

import dataclasses
from collections.abc import Callable
from typing import Any, Self

import numpy as np
import torch
from msgspec.structs import replace
from torch import Tensor

from pgrun.config.schema import Settings
from pgrun.envs.actions import Actions
from pgrun.estimator.baselines.base import Baseline, Context, Metrics
from pgrun.estimator.estimator import Estimate, Estimator
from pgrun.estimator.steps import ScoredSteps, Steps
from pgrun.kernels.each import Layout
from pgrun.messages import UsageError
from pgrun.plugins.objects import UserObject
from pgrun.policy.policy import Policy
from pgrun.policy.torch_distribution import Distribution
from pgrun.rollout.batch import Batch
from pgrun.updates.objective import Objective, Vjp


class UsersEstimator(Estimator):
    def __init__(self, context: Context) -> None:
        (run,), self._device = context.runs, context.backend.device
        baseline = _UsersBaseline(context, self._steps) if run.baseline.target else None
        super().__init__(context, baseline)
        self._own = {
            name: UserObject(plugin, run.seed, self._device)
            for name, plugin in (("loss", run.loss), ("weights", run.weights))
            if plugin.target
        }
        self.parts = {**self.parts, **self._own}

    def _steps(self, batch: Batch, returns: np.ndarray) -> Steps:
        settings = replace(self._settings, gamma=float(self.gamma[0]))  # as scheduled
        return _steps_of(batch, returns, settings, self._device)

    def weights(self, batch: Batch, returns: np.ndarray, baseline: np.ndarray) -> np.ndarray:
        if "weights" not in self._own:
            return super().weights(batch, returns, baseline)
        steps = self._steps(batch, returns)
        weights = self._own["weights"].call(
            "__call__", steps, torch.tensor(baseline, device=self._device)
        )
        return _per_step(weights, returns, str(self._settings.weights.target))

    def objective(self, policy: Policy, batch: Batch, estimate: Estimate) -> Objective:
        objective = super().objective(policy, batch, estimate)
        if "loss" not in self._own:
            return objective
        steps = self._steps(batch, estimate.returns)
        return _WithLossTerm(
            **vars(objective), term=self._own["loss"], space=policy.actions, steps=steps
        )

    def fit(self, batch: Batch, returns: np.ndarray) -> Metrics:
        metrics = super().fit(batch, returns)
        for own in self._own.values():
            own.next_batch()
        return metrics


class _UsersBaseline(Baseline):
    def __init__(self, context: Context, steps: Callable[[Batch, np.ndarray], Steps]) -> None:
        super().__init__(context)
        (run,), self._steps = context.runs, steps
        self._name = run.baseline.target
        self._user = UserObject(
            run.baseline, run.seed, context.backend.device, context.policy.observation_size
        )
        self.parts = {"user": self._user}

    def predict(self, batch: Batch, returns: np.ndarray) -> np.ndarray:
        with torch.no_grad():
            values = self._user.call("predict", self._steps(batch, returns))
        return _per_step(values, returns, f"{self._name}.predict")

    def fit(self, batch: Batch, returns: np.ndarray) -> Metrics:
        user, metrics = self._user, None
        if hasattr(user.instance, "fit"):
            steps = self._steps(batch, returns)
            metrics = user.call("fit", steps, steps.returns)
        user.next_batch()
        return {str(k): np.array([torch.as_tensor(v).item()]) for k, v in (metrics or {}).items()}


@dataclasses.dataclass(kw_only=True)
class _WithLossTerm(Objective):
    """Autograd takes the term as far as the network's outputs, where it joins the other slopes."""

    term: UserObject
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
        loss = torch.as_tensor(self.term.call("__call__", scored))
        self.latest_extra_loss = loss.item()
        return loss, leaves

    def extra_loss(self, outputs: np.ndarray) -> float:
        return self._loss(outputs)[0].item()

    def gradient(self, outputs: np.ndarray, vjp: Vjp | None = None) -> np.ndarray:
        slopes, vjp = (
            self.slopes(outputs),
            vjp or self._vjp,
        )  # first, since `clipped` sets the weights
        loss, leaves = self._loss(outputs)
        if not loss.requires_grad:
            return vjp(slopes)
        by_output, by_parameter = torch.autograd.grad(loss, leaves, materialize_grads=True)
        gradient = vjp(slopes - by_output.cpu().numpy())
        gradient[0, self.network.columns] -= by_parameter.cpu().numpy()
        return gradient

    def select(self, steps: np.ndarray, layout: Layout) -> Self:
        rows = torch.as_tensor(steps, device=self.term.device)
        chosen = {k: v[rows] if isinstance(v, Tensor) else v for k, v in vars(self.steps).items()}
        return dataclasses.replace(super().select(steps, layout), steps=Steps(**chosen))  # type: ignore[arg-type]


def _steps_of(batch: Batch, returns: np.ndarray, settings: Settings, device: str) -> Steps:
    """Copies, so that users' code cannot change the batch."""
    episode = np.arange(len(batch.lengths)).repeat(batch.lengths)
    arrays = {
        "observations": np.asarray(batch.observations), "features": batch.features,
        "t": batch.t.astype(np.int64), "episode": episode,
        "actions": batch.actions, "rewards": batch.rewards, "returns": returns,
        "group": episode // (settings.group_size or len(batch.lengths)),
    }  # fmt: skip
    tensors = {name: torch.tensor(array, device=device) for name, array in arrays.items()}
    return Steps(**tensors, num_episodes=len(batch.lengths), gamma=settings.gamma)


def _per_step(values: Any, like: np.ndarray, source: str) -> np.ndarray:
    """What a user's code returned, as float32 [steps]."""
    tensor = torch.as_tensor(values)
    if tensor.shape != like.shape:
        raise UsageError(
            f"{source} must return one value for each step, shape {like.shape}, "
            f"but it returned shape {tuple(tensor.shape)}."
        )
    return tensor.detach().float().cpu().numpy().copy()
