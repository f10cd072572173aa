"""The parts of the method that make it independent of units, lengths and kinds of observation."""

import numpy as np
import pytest
import torch
from helpers import NETWORKS, assert_same_run, learner_for, objective_of, settings_for

import pgrun
from pgrun.policy.network import TABLE_GAIN
from pgrun.updates.action_scale import ActionScale, Step, scale_slopes
from pgrun.updates.batch import in_parts

DOSE = "env.id=errands:Dose cores=1"


def log_probs(batch, outputs, u=0.0):
    mean, log_std = torch.as_tensor(outputs).double().T
    scale = torch.exp(torch.as_tensor(u))
    normal = torch.distributions.Normal(scale * mean, scale * log_std.exp())
    return normal.log_prob(torch.tensor(batch.actions[:, 0])), normal.entropy()


def test_the_slope_of_the_scale_equals_autograds():
    learner = learner_for(f"{DOSE} entropy_bonus=0.3")
    batch, sums = learner.collect(), np.zeros((1, 6, 1))
    terms = objective_of(learner, batch).terms
    scale_slopes(
        batch.layout, terms.actions, batch.outputs, terms.weights, terms.entropy_bonus, sums
    )
    u = torch.zeros((), dtype=torch.float64, requires_grad=True)
    log_prob, entropy = log_probs(batch, batch.outputs, u)
    (torch.tensor(terms.weights) * log_prob + 0.3 * entropy).sum().backward()
    assert sums[0, 0, 0] == pytest.approx(u.grad.item(), rel=1e-5)


@pytest.mark.parametrize("net", [*NETWORKS, "net=linear", "net=gru"])
def test_a_step_in_the_scale_multiplies_the_whole_action(net):
    learner = learner_for(f"{DOSE} {net}")
    objective = objective_of(learner, learner.collect())
    before = objective.outputs().copy()
    step = Step(np.log([[3.0]]), shift=0.0, least_std=0.0, memory=1.0)
    ActionScale([learner.settings], learner.policy, learner.optimiser).take(step)
    expected = before * [3, 1] + [0, np.log(3)]
    np.testing.assert_allclose(objective.outputs(), expected, rtol=1e-4, atol=1e-6)


@pytest.mark.parametrize(
    ("recipe", "unit", "high"),
    [("general", 1, 1e12), ("general", 300, "inf"), ("natural", 1, 1e3), ("clipped", 1, 1e3)],
)
def test_it_learns_whatever_the_actions_units(train, recipe, unit, high):
    line = f"{DOSE} experiment={recipe} +env.kwargs.unit={unit} +env.kwargs.high={high}"
    (run,) = train(f"{line} steps=40000 steps_per_update=100 gamma=0")
    assert run.final_return > -4, "the best dose that ignores the patient gets −5"


def test_means_that_have_all_left_the_bounds_come_back_to_one_std_from_them():
    learner = learner_for(f"{DOSE} net=linear init.output_scale=0 init.bias=[-9] lr=1e-9")
    batch = learner.collect()
    objective = objective_of(learner, batch)
    learner.update(learner.parts_of(objective, batch.outputs), np.array([1e-20]))
    np.testing.assert_allclose(objective.outputs()[:, 0], -0.5, rtol=1e-5)


def test_the_parts_add_up_to_the_importance_weighted_gradient():
    learner = learner_for(f"{DOSE} +env.kwargs.length=3700 net=linear")
    batch = learner.collect()
    whole, network = objective_of(learner, batch), learner.policy.network
    first = next(later := in_parts(whole, batch.outputs, np.array([1200])))
    network.parameters[:, network.columns] += 0.03  # as the first part's step would
    parts = list(later)
    assert [len(outputs) for _, outputs in (first, *parts)] == [1234, 1233, 1233]

    theta = torch.tensor(
        network.parameters[0, network.columns], dtype=torch.float64, requires_grad=True
    )
    means = theta[0] * torch.tensor(batch.observations[:, 0]) + theta[1]
    now = log_probs(batch, torch.stack([means, theta[2].expand(3700)], 1))[0]
    ratios = (now - log_probs(batch, batch.outputs)[0]).exp()
    (torch.tensor(whole.terms.weights) * ratios)[np.arange(3700) % 3 > 0].sum().backward()
    total = sum(part.gradient(outputs)[0, network.columns] for part, outputs in parts)
    np.testing.assert_allclose(total, theta.grad, rtol=2e-3)

    network.parameters[:, network.columns] += 1
    assert len(list(in_parts(whole, batch.outputs, np.array([1200])))) == 1, "too far to trust"


def test_a_few_very_long_episodes_are_enough(train):
    line = f"{DOSE} +env.kwargs.length=6000 steps=48000 steps_per_update=100 gamma=0"
    split, whole = (train(f"{line} split_long_batches={word}")[0] for word in ("true", "false"))
    assert split.final_return > -3 and whole.final_return < -5


def test_seeds_with_long_batches_train_together_as_they_do_alone(train):
    line = "env=gym env.id=Pendulum-v1 steps_per_update=40 updates=6"
    assert_same_run(train(f"{line} num_seeds=3")[2].directory, train(f"{line} seed=2")[0].directory)


def test_a_gentle_fine_tuning_keeps_a_precise_policy(train):
    line = f"{DOSE} +env.kwargs.high=100 steps_per_update=100 gamma=0"
    (first,) = train(f"{line} steps=40000")
    (second,) = train(f"{line} steps=3000 lr=1e-5 action_scale_lr=1e-3 init.from={first.directory}")
    assert second.final_return > first.final_return - 0.3 > -2


def test_a_learned_scale_resumes_exactly(train, command):
    line = f"{DOSE} +env.kwargs.high=1e3 lr_decay=false steps_per_update=100"
    train(f"{line} updates=10 output_dir=run")
    command("resume run updates=20 --trust")
    assert_same_run("run", train(f"{line} updates=20")[0].directory, budget_differs=True)


@pytest.mark.parametrize("network", NETWORKS)
def test_a_tables_step_is_the_exact_gradient(train, network):
    """With logits of 0, ∇log π for a state's logits is the action's one-hot vector less 1/3."""
    line = "env.id=errands:Lockers experiment=plain net=table optimizer=sgd lr=1e-3 cores=1"
    (run,) = train(
        f"{line} {network} episodes_per_update=1 updates=1 seed={_seed_that_opens(train, line)}"
    )
    policy = pgrun.load(run.directory)
    logits = np.array(
        [policy.network(torch.tensor([[float(state)]])).detach()[0] for state in range(4)]
    )
    bias = np.median(logits, axis=0)
    (state,) = np.flatnonzero(abs(logits - bias).sum(1) > 1e-6)
    slope = np.eye(3)[(state + 5) % 3] - 1 / 3
    np.testing.assert_allclose(bias, 1e-3 * slope, rtol=1e-4)
    np.testing.assert_allclose(logits[state] - bias, 1e-3 * TABLE_GAIN**2 * slope, rtol=1e-4)


def _seed_that_opens(train, line):
    runs = train(f"{line} episodes_per_update=1 updates=1 num_seeds=8")
    return next(run.seed for run in runs if run.final_return)


def test_a_huge_table_is_looked_up_and_acts_when_loaded(train):
    (run,) = train("env.id=errands:Lockers +env.kwargs.count=100000 steps=4000 cores=1")
    assert run.config["net"]["name"] == "table" and run.final_return > 0.95
    policy, lockers = pgrun.load(run.directory), range(100_001, 100_005)
    assert [policy.act(locker, greedy=True) for locker in lockers] == [one % 3 for one in lockers]


def test_an_image_in_a_dict_is_convolved_and_joined_with_the_rest(train):
    (run,) = train("env.id=errands:Signpost steps=6000 cores=1")
    assert run.config["net"]["name"] == "conv" and run.final_return > 0.9


def test_a_batch_with_no_reward_leaves_the_policy_alone():
    learner = learner_for("env.id=errands:Lift +env.kwargs.bug=unpaid")
    batch = learner.collect()
    learner.estimator.fit(batch, np.random.default_rng(0).random(len(batch.t), np.float32))
    estimate = learner.estimator.estimate(learner.collect())
    assert np.ptp(estimate.baseline) > 0 and not estimate.weights.any()


def test_one_action_is_refused(refusal):
    assert "only one action" in refusal(f"{DOSE} +env.kwargs.low=4")


@pytest.mark.parametrize(
    ("line", "sizes"),
    [
        ("", (None, 600)),
        ("steps=40000", (None, 100)),
        ("steps=40000 steps_per_update=900", (None, 900)),
        ("episodes=800", (8, None)),
        ("baseline=leave_one_out", (8, None)),
        ("experiment=natural episodes=800", (None, 2000)),
    ],
)
def test_the_batch_suits_the_budget_and_the_estimator(line, sizes):
    settings = settings_for(f"{DOSE} {line}")
    assert (settings.episodes_per_update, settings.steps_per_update) == sizes


def test_the_taxi_recipe_reaches_its_mark(train):
    assert train("env=taxi")[0].final_return > 7
