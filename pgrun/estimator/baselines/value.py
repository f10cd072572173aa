"""A learned value function, the critic, and what it sees."""

import math
from typing import Any, NamedTuple

import numpy as np

from pgrun.estimator.baselines.base import Baseline, Context, Metrics
from pgrun.kernels.each import Layout, PerRun, PerStep, each_run
from pgrun.kernels.link import inlined
from pgrun.kernels.randomness import CRITIC_WEIGHTS, derived_seed
from pgrun.policy.chunks import LARGE_OBSERVATION, Deferred
from pgrun.policy.mlp import CompiledMlp
from pgrun.policy.network import TABLE, Architecture
from pgrun.policy.normaliser import Normaliser
from pgrun.policy.policy import Policy
from pgrun.rollout.batch import Batch
from pgrun.state import State, under, within
from pgrun.updates.minibatches import climb, new_plan
from pgrun.updates.objective import Objective
from pgrun.updates.optimisers import Optimiser

# A table has an entry for each state, so at the full rate it would learn each batch's luck by heart.
_TABLE_RATE = 0.05


@each_run
def _with_time(seen: PerStep, t: PerStep, limit: int, inputs: PerStep) -> None:
    """The time goes from −1 to 1 over the longest episode. With a `limit` of 0, it is logarithmic."""
    for step in range(len(t)):
        for column in range(seen.shape[1]):
            inputs[step, column] = seen[step, column]
        inputs[step, -1] = (t[step] / (limit / 2) if limit else math.log1p(t[step]) / 4) - 1


class CriticInputs:
    """The features are the policy's memory, or what its convolutions found, as they were when it acted.

    They do not depend on the step's action, so they add no bias. They stand in for a large observation.
    """

    def __init__(self, policy: Policy, sees_time: bool, episode_limit: int | None) -> None:
        self._network, self._sees_time, self._limit = policy.network, sees_time, episode_limit or 0
        features, observation = policy.network.feature_size, policy.observation_size
        self._sees_observation = not features or observation <= LARGE_OBSERVATION
        self.are_deferred = policy.defers and self._sees_observation
        self.size = observation * self._sees_observation + features + sees_time

    def of_steps(self, batch: Batch) -> Any:
        seen = self._joined(batch.observations, batch.features)
        if not self._sees_time:
            return seen
        if not self.are_deferred:
            return self._timed(seen, batch.t, batch.layout)
        return Deferred(
            lambda rows: self._timed(
                np.asarray(seen[rows]), batch.t[rows], Layout.of_steps(len(rows))
            ),
            np.arange(len(seen)),
        )

    def of_final_observations(self, batch: Batch) -> np.ndarray:
        """For bootstrapping, under which the critic sees no time."""
        features = batch.features[batch.lengths.cumsum() - 1]
        if self._network.feature_size:
            act = self._network.frozen()
            features = act(batch.final_observations, Layout.of_runs(batch.counts), features)[1]
        return self._joined(batch.final_observations, features)

    def _joined(self, observations: np.ndarray, features: np.ndarray) -> np.ndarray:
        if not self._network.feature_size:
            return observations
        return np.hstack([observations, features]) if self._sees_observation else features

    def _timed(self, seen: np.ndarray, t: np.ndarray, layout: Layout) -> np.ndarray:
        return _with_time(layout, seen, t, self._limit, np.empty((len(t), self.size), np.float32))


class ErrorTerms(NamedTuple):
    returns: PerStep
    shift: PerRun
    scale: PerRun
    is_mean: bool  # over the steps, rather than a sum


@inlined
def error_slopes(
    terms: ErrorTerms, step: int, steps: int, outputs: np.ndarray, slopes: np.ndarray
) -> None:
    """The slope of −½ (standardised G − network)²."""
    target = (terms.returns[step] - terms.shift[0]) * terms.scale[0]
    slopes[0] = (target - outputs[0]) / (steps if terms.is_mean else 1)


@each_run
def _loss(returns: PerStep, shift: PerRun, scale: PerRun, outputs: PerStep, loss: PerRun) -> None:
    """The mean of ½ (standardised G − network)²."""
    total = 0.0
    for step in range(len(returns)):
        total += 0.5 * ((returns[step] - shift[0]) * scale[0] - outputs[step, 0]) ** 2
    loss[0] = total / len(returns)


@each_run
def in_reward_units(outputs: PerStep, shift: PerRun, scale: PerRun, out: PerStep) -> None:
    for step in range(len(outputs)):
        out[step] = shift[0] + outputs[step, 0] / scale[0]


class Evaluated(NamedTuple):
    """The critic's view of a batch, from before it learns from it."""

    batch: Batch
    inputs: np.ndarray
    outputs: np.ndarray
    values: np.ndarray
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
        # The policy's and the critic's steps do not depend on each other, and the loop waits for both.
        # Under the other rules, the policy's are over before a thread could wake.
        self._learns_beside_policy = runs[0].update in ("natural", "clipped")
        states = context.policy.states
        sees_time = self._critic.time_input and not self._critic.bootstrap and not states
        self._inputs = CriticInputs(context.policy, sees_time, context.episode_limit)
        self._rates = np.array([run.critic.lr for run in runs]) * (_TABLE_RATE if states else 1)
        self._plan = new_plan(
            len(runs), parts=self._critic.minibatches, turns=self._critic.gradient_steps,
            split_steps=[run.part_steps for run in runs],
        )  # fmt: skip

        shape = Architecture([self._inputs.size, *self._critic.hidden, 1], "relu")
        shape = Architecture([states, 1], TABLE) if states else shape
        initial = [shape.initial(derived_seed(run.seed, CRITIC_WEIGHTS), 0.0) for run in runs]
        self._network = context.backend.critic(shape, np.array(initial))
        if self._inputs.are_deferred:
            self._network = context.backend.in_chunks(self._network, self._inputs.size)
        self._optimiser = Optimiser(self._critic.optimizer, self._network)
        self._targets = Normaliser(len(runs), 1)
        self._latest: Evaluated | None = None

    def can_replay(self, steps: int) -> bool:
        is_one_kernel = isinstance(self._network, CompiledMlp) and self._network.is_one_part(steps)
        return (
            is_one_kernel and not self._critic.bootstrap and self.context.runs[0].update == "batch"
        )

    def predict(self, batch: Batch, returns: np.ndarray) -> np.ndarray:
        return self.evaluate(batch).values

    def evaluate(self, batch: Batch) -> Evaluated:
        """The network runs only once for each batch."""
        if not (self._latest and self._latest.batch is batch):
            inputs = self._inputs.of_steps(batch)
            outputs = self._network.forward(inputs, batch.layout)
            values = self._values(outputs, batch.layout)
            self._latest = Evaluated(batch, inputs, outputs, values, self._final_values(batch))
        return self._latest

    def _values(self, outputs: np.ndarray, layout: Layout) -> np.ndarray:
        return in_reward_units(layout, outputs, self._targets.shift, self._targets.scale)

    def _final_values(self, batch: Batch) -> np.ndarray:
        """[episodes]: V of the last observation if only the time limit ended the episode, else 0."""
        if not self._critic.bootstrap:
            return np.zeros(len(batch.lengths), np.float32)
        layout = Layout.of_runs(batch.counts)
        outputs = self._network.forward(self._inputs.of_final_observations(batch), layout)
        return np.where(batch.terminated, 0, self._values(outputs, layout))

    def fit(self, batch: Batch, returns: np.ndarray) -> Metrics:
        before, self._latest = self.evaluate(batch), None
        self._learn(before, returns)
        shift, scale = self._targets.shift, self._targets.scale
        losses = np.zeros((len(self._rates), 1))
        _loss(batch.layout, returns, shift, scale, before.outputs, losses)
        return {"critic_loss": losses[:, 0]}

    def forget(self, shares: np.ndarray) -> None:
        self._targets.forget(shares)

    def _objective(self, before: Evaluated, returns: np.ndarray, is_mean: bool) -> Objective:
        layout = before.batch.layout
        if self._critic.normalize_returns:
            self._targets.update(returns.reshape(-1, 1), layout)
        terms = ErrorTerms(returns, self._targets.shift, self._targets.scale, is_mean)
        return Objective(self._network, layout, before.inputs, error_slopes, terms)

    def _learn(self, before: Evaluated, returns: np.ndarray) -> None:
        whole = self._objective(before, returns, is_mean=True)

        critic, optimiser = self._critic, self._optimiser
        if critic.gradient_steps == critic.minibatches == 1 and not self._plan["split_steps"][0]:
            optimiser.ascend(whole.gradient(before.outputs), whole.layout, self._rates)
        elif self._learns_beside_policy and whole.is_compiled:
            self.context.backend.threads.start(
                lambda: climb(whole, optimiser, self._plan, self._rates)
            )
        else:
            climb(whole, optimiser, self._plan, self._rates)

    def state(self) -> State:
        return (
            self._network.state()
            | under("adam", self._optimiser.state())
            | under("targets", self._targets.state())
        )

    def load_state(self, state: State) -> None:
        self._network.load_state(state)
        self._optimiser.load_state(within("adam", state))
        self._targets.load_state(within("targets", state))


class PerStepValue(Value):
    """Under `update=per_step` the critic takes a step at each t too, as in the textbook.

    Its steps do not depend on the policy's, so `predict` takes them all first.
    """

    _before_batch: State | None = None

    def predict(self, batch: Batch, returns: np.ndarray) -> np.ndarray:
        """V at each t, as it stands after the steps for earlier t."""
        self._before_batch = {name: value.copy() for name, value in self.state().items()}
        shift, scale = self._targets.shift.copy(), self._targets.scale.copy()
        objective = self._objective(self.evaluate(batch), returns, is_mean=False)
        repeats = self._critic.gradient_steps
        steps = np.arange(len(returns)).repeat(repeats)
        objective = objective.select(steps, Layout(batch.lengths * repeats, batch.counts))
        outputs = climb(objective, self._optimiser, new_plan(len(self._rates)), self._rates)
        return in_reward_units(batch.layout, outputs[::repeats, None].copy(), shift, scale)

    def _learn(self, before: Evaluated, returns: np.ndarray) -> None:
        """`predict` has taken the steps already, and now they count."""
        self._before_batch = None

    def state(self) -> State:
        """Steps through a batch count only once `fit` has accepted that batch."""
        return self._before_batch or super().state()
