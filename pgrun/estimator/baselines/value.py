"""A learned value function: the critic."""

from typing import NamedTuple

import numpy as np

from pgrun.estimator.baselines.base import Baseline, Context, Metrics
from pgrun.estimator.baselines.critic_inputs import CriticInputs
from pgrun.estimator.returns import lambda_return, reward_to_go
from pgrun.kernels.each import Layout, PerRun, PerStep, each_run
from pgrun.kernels.link import inlined
from pgrun.kernels.randomness import CRITIC_WEIGHTS, derived_seed
from pgrun.policy.network import Architecture
from pgrun.policy.normaliser import Normaliser
from pgrun.rollout.batch import Batch
from pgrun.state import State, under, within
from pgrun.updates.objective import Objective
from pgrun.updates.optimisers import Optimiser
from pgrun.updates.per_step import step_through


class ErrorTerms(NamedTuple):
    returns: PerStep
    shift: PerRun
    scale: PerRun
    is_mean: bool  # over the steps, rather than a sum


@inlined
def error_slopes(terms: ErrorTerms, step: int, outputs: np.ndarray, slopes: np.ndarray) -> None:
    """The slope of −½ (standardised G − network)²."""
    target = (terms.returns[step] - terms.shift[0]) * terms.scale[0]
    slopes[0] = (target - outputs[0]) / (len(terms.returns) if terms.is_mean else 1)


@each_run
def _loss(returns: PerStep, shift: PerRun, scale: PerRun, outputs: PerStep, loss: PerRun) -> None:
    """The mean of ½ (standardised G − network)²."""
    total = 0.0
    for step in range(len(returns)):
        total += 0.5 * ((returns[step] - shift[0]) * scale[0] - outputs[step, 0]) ** 2
    loss[0] = total / len(returns)


@each_run
def _in_reward_units(outputs: PerStep, shift: PerRun, scale: PerRun, out: PerStep) -> None:
    for step in range(len(outputs)):
        out[step] = shift[0] + outputs[step, 0] / scale[0]


class _Evaluated(NamedTuple):
    """The critic's view of a batch, from before it learns from it."""

    batch: Batch
    inputs: np.ndarray
    outputs: np.ndarray
    final_values: np.ndarray  # [episodes]


class Value(Baseline):
    """b[i,t] = V(s[i,t], t), read before it is fitted to that step.

    V = mean + deviation × network, with the mean and deviation of all its targets so far, so one
    learning rate suits any scale of reward. With bootstrapping the episode has no horizon, so V
    takes no t.
    """

    def __init__(self, context: Context) -> None:
        super().__init__(context)
        runs, self._critic = context.runs, context.runs[0].critic
        self._is_per_step = runs[0].update == "per_step"
        # A small minibatch cannot be shared among cores, but the policy's and the critic's steps do
        # not depend on each other. The training loop waits for both.
        self._learns_beside_policy = runs[0].update in ("natural", "clipped")
        sees_time = self._critic.time_input and not self._critic.bootstrap
        self._inputs = CriticInputs(context.policy, sees_time, context.episode_limit)
        self._rates = np.array([run.critic.lr for run in runs])
        self._gae_lambda = np.array([run.critic.gae_lambda for run in runs])
        self._is_monte_carlo = not self._critic.bootstrap and self._gae_lambda.min() == 1

        sizes = [self._inputs.size, *self._critic.hidden, 1]
        shape, seeds = Architecture(sizes, "relu"), [run.seed for run in runs]
        initial = [shape.initial(derived_seed(seed, CRITIC_WEIGHTS), 0.0) for seed in seeds]
        self._network = context.backend.mlp(shape, np.array(initial))
        if self._inputs.are_deferred:
            self._network = context.backend.in_chunks(self._network, self._inputs.size)
        self._optimiser = Optimiser(self._critic.optimizer, self._network)
        self._targets = Normaliser(len(runs), 1)
        self._latest: _Evaluated | None = None
        self._before_batch: State | None = None

    def _evaluate(self, batch: Batch) -> _Evaluated:
        """Once for each batch."""
        if not (self._latest and self._latest.batch is batch):
            inputs = self._inputs.of_steps(batch)
            outputs = self._network.forward(inputs, batch.layout)
            self._latest = _Evaluated(batch, inputs, outputs, self._final_values(batch))
        return self._latest

    def _values(self, outputs: np.ndarray, layout: Layout) -> np.ndarray:
        return _in_reward_units(layout, outputs, self._targets.shift, self._targets.scale)

    def estimate(self, batch: Batch, gamma: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        layout, (_, inputs, outputs, finals) = batch.layout, self._evaluate(batch)
        values = self._values(outputs, layout)
        if self._is_monte_carlo:
            returns = reward_to_go(layout, batch.rewards, gamma)
        else:
            returns = lambda_return(layout, batch.rewards, values, finals, gamma, self._gae_lambda)
        return returns, self._step_through(inputs, layout, returns) if self._is_per_step else values

    def monte_carlo(self, batch: Batch, gamma: np.ndarray, returns: np.ndarray) -> np.ndarray:
        if self._is_monte_carlo:
            return returns
        finals, ones = self._evaluate(batch).final_values, np.ones(len(gamma))
        return lambda_return(batch.layout, batch.rewards, returns, finals, gamma, ones)

    def _final_values(self, batch: Batch) -> np.ndarray:
        """[episodes]: V of the last observation if only the time limit ended the episode, else 0."""
        if not self._critic.bootstrap:
            return np.zeros(len(batch.lengths), np.float32)
        layout = Layout.of_runs(batch.counts)
        values = self._values(
            self._network.forward(self._inputs.of_final_observations(batch), layout), layout
        )
        return np.where(batch.terminated, 0, values)

    def _objective(self, inputs: np.ndarray, layout: Layout, returns: np.ndarray) -> Objective:
        if self._critic.normalize_returns:
            self._targets.update(returns.reshape(-1, 1), layout)
        terms = ErrorTerms(returns, self._targets.shift, self._targets.scale, not self._is_per_step)
        return Objective(self._network, layout, inputs, error_slopes, terms)

    def _minibatches(self, whole: Objective) -> list[Objective | None]:
        """A run's steps go to each in turn, so that each covers all its episodes evenly."""
        if (count := self._critic.minibatches) == 1:
            return [whole]
        steps = whole.layout.steps
        turns = (np.arange(steps.sum()) - (steps.cumsum() - steps).repeat(steps)) % count
        used = range(min(count, self._critic.gradient_steps))
        return [whole.minibatch(turns == turn) if turn < steps.max() else None for turn in used]

    def _step_through(self, inputs: np.ndarray, layout: Layout, returns: np.ndarray) -> np.ndarray:
        """V at each t, as it stands after the steps for earlier t.

        These steps do not depend on the policy's, so taking them first changes nothing.
        """
        self._before_batch = {name: value.copy() for name, value in self.state().items()}
        shift, scale = self._targets.shift.copy(), self._targets.scale.copy()
        objective, repeats = self._objective(inputs, layout, returns), self._critic.gradient_steps
        steps = np.arange(len(inputs)).repeat(repeats)
        objective = objective.select(steps, Layout(layout.lengths * repeats, layout.counts))
        outputs = step_through(objective, self._optimiser, self._rates)[::repeats]
        return _in_reward_units(layout, np.ascontiguousarray(outputs), shift, scale)

    def fit(self, batch: Batch, returns: np.ndarray) -> Metrics:
        _, inputs, outputs, _ = self._evaluate(batch)
        self._latest = self._before_batch = None
        if not self._is_per_step:
            objective = self._objective(inputs, batch.layout, returns)
            if self._learns_beside_policy and objective.is_compiled:
                self.context.backend.threads.start(lambda: self._learn(objective, outputs))
            else:
                self._learn(objective, outputs)
        shift = self._targets.shift
        scale = self._targets.scale
        losses = np.zeros((len(self._rates), 1))
        return {"critic_loss": _loss(batch.layout, returns, shift, scale, outputs, losses)[:, 0]}

    def _learn(self, whole: Objective, first_outputs: np.ndarray) -> None:
        parts = self._minibatches(whole)
        for step in range(self._critic.gradient_steps):
            if part := parts[step % len(parts)]:
                outputs = first_outputs if part is whole and not step else part.outputs()
                self._optimiser.ascend(part.gradient(outputs), part.layout, self._rates)

    def state(self) -> State:
        """Steps through a batch count only once `fit` has accepted that batch."""
        return self._before_batch or (
            self._network.state()
            | under("adam", self._optimiser.state())
            | under("targets", self._targets.state())
        )

    def load_state(self, state: State) -> None:
        self._network.load_state(state)
        self._optimiser.load_state(within("adam", state))
        self._targets.load_state(within("targets", state))
