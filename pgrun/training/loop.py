"""The training loop: collect episodes, weigh each step, take the gradient, step, record."""

import numpy as np
from torch import Tensor

from pgrun.estimator.gradient import describe
from pgrun.rollout.batch import Batch
from pgrun.rollout.faults import find_faults
from pgrun.training.population import Population
from pgrun.training.recorder import Recorder
from pgrun.updates.optimisers import norms


def train(population: Population, recorder: Recorder) -> None:
    policy, estimator, tally = population.policy, population.estimator, population.tally
    while recorder.continues():
        with recorder.saving_on_error():  # the policy and the counters are still as they were
            raw = population.collect(recorder.active)
            episodes = policy.as_seen(raw)
            weighing = estimator.weigh(episodes)
            estimate = estimator.differentiate(policy, episodes, weighing.weights)
            lengths = norms(estimate.gradient)
            recorder.fail(find_faults(raw, lengths, tally.episodes))
            fit = estimator.fit(episodes, weighing.returns)

        rates = population.learning_rates()
        tally.add(raw)
        recorder.consider_best(raw)
        if population.settings.update == "batch":
            population.descend(estimate.gradient, rates)
        else:
            _step_through_time(population, episodes, weighing.weights, rates)
        policy.update_normaliser(raw)

        metrics = (
            fit | describe(episodes, weighing, estimate) | {"gradient_norm": lengths, "lr": rates}
        )
        recorder.record(raw, metrics)
        if population.settings.eval_every:
            with recorder.saving_on_error():
                recorder.record_evaluation(population.evaluate_where_due(raw))


def _step_through_time(
    population: Population, episodes: Batch, weights: Tensor, rates: np.ndarray
) -> None:
    """`update=per_step`: w stays fixed, and each t is scored by the parameters as they then stand."""
    for t in range(episodes.by_episode.longest):
        now, steps = episodes.at_time(t)
        estimate = population.estimator.differentiate(
            population.policy, now, weights[steps], just_acted=False
        )
        population.descend(estimate.gradient, rates * now.by_run.lengths)
