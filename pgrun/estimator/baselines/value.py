"""A learned value function: the critic."""

import numpy as np
import torch
from torch import Tensor

from pgrun.estimator.baselines.base import Baseline, Context, Metrics
from pgrun.estimator.returns import lambda_return, reward_to_go
from pgrun.kernels.randomness import CRITIC_WEIGHTS, derived_seed
from pgrun.kernels.segments import Segments
from pgrun.policy.mlp import Mlp
from pgrun.policy.normaliser import RunningMoments
from pgrun.policy.parameters import Parameters
from pgrun.policy.steps_last import steps_last
from pgrun.rollout.batch import Batch
from pgrun.updates.optimisers import Adam


class Value(Baseline):
    """b[i,t] = V(s[i,t], t), read before it is fitted to the batch.

    V = mean + deviation × network, with the mean and deviation of all its targets so far, so one
    learning rate suits any scale of reward. With bootstrapping the episode has no horizon, so V
    takes no t.
    """

    def __init__(self, context: Context) -> None:
        super().__init__(context)
        runs, critic = context.runs, context.runs[0].critic
        self._bootstrap, self._gradient_steps = critic.bootstrap, critic.gradient_steps
        self._rates = np.array([run.critic.lr for run in runs])
        self._gae_lambda = np.array([run.critic.gae_lambda for run in runs])

        inputs = context.observation_size + (not self._bootstrap)
        self._mlp = Mlp([inputs, *critic.hidden, 1], "relu", context.threads)
        seeds = [derived_seed(run.seed, CRITIC_WEIGHTS) for run in runs]
        initial = np.array([self._mlp.initial(seed, output_scale=0.0) for seed in seeds])
        self._parameters = Parameters(initial, self._mlp.columns, self._mlp.size, context.device)
        self._optimiser = Adam(self._parameters)
        self._targets = RunningMoments(len(runs), 1, context.device)
        self.parts = {
            "network": self._parameters,
            "adam": self._optimiser,
            "targets": self._targets,
        }
        self._latest: tuple[Batch, Tensor, Tensor] | None = None

    def _inputs_and_outputs(self, episodes: Batch) -> tuple[Tensor, Tensor]:
        if not (self._latest and self._latest[0] is episodes):
            inputs = episodes.observations
            if not self._bootstrap:
                time = episodes.t / (self.context.episode_limit / 2) - 1
                inputs = torch.cat([inputs, time[:, None]], dim=1)
            self._latest = (
                episodes,
                inputs,
                self._mlp(self._parameters.values, inputs, episodes.by_run),
            )
        return self._latest[1:]

    def _in_reward_units(self, outputs: Tensor, runs: Segments) -> Tensor:
        shift, scale = self._units(runs)
        return outputs[0, : len(shift)] / scale + shift

    def _units(self, runs: Segments) -> tuple[Tensor, Tensor]:
        return runs.spread(self._targets.shift[:, 0]), runs.spread(self._targets.scale[:, 0])

    def estimate(self, episodes: Batch, gamma: np.ndarray) -> tuple[Tensor, Tensor]:
        values = self._in_reward_units(self._inputs_and_outputs(episodes)[1], episodes.by_run)
        if not self._bootstrap and self._gae_lambda.min() == 1:
            return reward_to_go(episodes, gamma), values
        finals = self._final_values(episodes)
        return lambda_return(episodes, gamma, self._gae_lambda, values, finals), values

    def _final_values(self, episodes: Batch) -> Tensor:
        """[episodes]: V of the last observation if only the time limit ended the episode, else 0."""
        if not self._bootstrap:
            return episodes.rewards.new_zeros(len(episodes.lengths))
        runs, device = episodes.episodes_by_run, episodes.device
        finals = torch.as_tensor(episodes.final_observations, device=device)
        values = self._in_reward_units(self._mlp(self._parameters.values, finals, runs), runs)
        return values.masked_fill(torch.as_tensor(episodes.terminated, device=device), 0)

    def fit(self, episodes: Batch, returns: Tensor) -> Metrics:
        """Adam steps on each run's mean of ½ (network − standardised G)²."""
        runs, (inputs, outputs) = episodes.by_run, self._inputs_and_outputs(episodes)
        self._latest = None
        self._targets.update(returns[:, None], runs)
        shift, scale = self._units(runs)
        targets = (returns - shift) * scale
        steps = runs.spread_from_host(runs.lengths)
        for step in range(self._gradient_steps):
            parameters = self._parameters.values.detach().requires_grad_()
            outputs = self._mlp(parameters, inputs, runs, known=None if step else outputs)
            errors = steps_last(((outputs.detach()[0, : len(steps)] - targets) / steps)[:, None])
            (gradient,) = torch.autograd.grad((outputs * errors).sum(), parameters)
            self._optimiser.step(gradient, self._rates)
        return {}
