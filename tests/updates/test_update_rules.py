"""Natural and clipped updates, groups and users' weights, against autograd and known answers."""

import dataclasses

import numpy as np
import pytest
import torch
from helpers import NETWORKS, csv_rows, learner_for, objective_of
from torch.distributions import Categorical, Normal, kl_divergence

from pgrun.kernels.each import Layout
from pgrun.policy.distribution import mean_kl
from pgrun.policy.torch_distribution import Distribution
from pgrun.store.checkpoint import read_checkpoint
from pgrun.store.tables import read_table
from pgrun.updates.clipped import ClippedTerms, clipped_slopes
from pgrun.updates.minibatches import new_plan
from pgrun.updates.natural import conjugate_gradients, fisher_product

TASKS = {
    "mixed": "env=gym env.id=toys:Spy-v0 +env.kwargs.does=nested +env.kwargs.sees=image normalize_observations=true",
    "masked": "env=gym env.id=everyday:NestedMask env.action_mask=true",
    "taxi": "env=gym env.id=Taxi-v4 env.action_mask=true env.max_episode_steps=6 net.hidden=[1]",
    "linear": "env=acrobot env.max_episode_steps=5 net.hidden=[]",
}
pytestmark = pytest.mark.usefixtures("one_thread")
each_case = pytest.mark.parametrize("line", [f"{t} {n}" for t in TASKS.values() for n in NETWORKS])


def setting_up(line):
    """A batch, its objective, θ, and the network's outputs as a torch function of θ."""
    learner = learner_for(f"experiment=plain net.hidden=[3,2] init.std=0.6 {line}")
    policy = learner.policy
    batch = policy.as_seen(learner.collect())
    layers, reals = policy.network.module(0).double(), policy.actions.continuous
    shapes = {name: value.shape for name, value in layers.named_parameters()}

    def outputs_at(theta):
        *parts, log_std = theta.split([*(shape.numel() for shape in shapes.values()), reals])
        named = {name: part.view(shapes[name]) for name, part in zip(shapes, parts, strict=True)}
        computed = torch.func.functional_call(
            layers, named, torch.tensor(batch.observations).double()
        )
        return torch.cat([computed, log_std.expand(len(computed), -1)], dim=1)

    theta = torch.tensor(policy.state()["network/parameters"][0]).double()
    return learner, batch, objective_of(learner, batch), theta, outputs_at


def torchs_kl(space, allowed, before, after):
    def parts(outputs):
        logits, means, log_std = outputs.split(
            [space.logits, space.continuous, space.continuous], 1
        )
        if allowed.size:
            logits = logits.masked_fill(torch.tensor(~allowed), -50)
        choices = [Categorical(logits=own) for own in logits.split(space.options.tolist(), 1)]
        return [*choices, Normal(means, log_std.exp())]

    return sum(
        kl_divergence(p, q).sum() for p, q in zip(parts(before), parts(after), strict=True)
    ) / len(before)


@each_case
def test_the_fisher_product_equals_the_explicit_matrix(line):
    learner, batch, objective, theta, outputs_at = setting_up(line)
    space, network, before = learner.policy.actions, objective.network, outputs_at(theta)
    fisher = torch.autograd.functional.hessian(
        lambda at: torchs_kl(space, batch.allowed, before, outputs_at(at)), theta, vectorize=True
    )
    assert fisher.abs().max() > 0.01
    for seed in range(3):
        vector = np.zeros_like(network.parameters)
        vector[0, network.columns] = own = np.random.default_rng(seed).normal(size=len(theta))
        product = fisher_product(objective, objective.linearised(), vector)[0, network.columns]
        np.testing.assert_allclose(
            product, fisher.numpy() @ own, rtol=1e-3, atol=1e-5 * abs(product).max()
        )

    after = outputs_at(theta + 0.3 * torch.tensor(own))
    ours = mean_kl(batch.layout, space.options, batch.allowed, batch.outputs, after.float().numpy())
    assert ours[0] == pytest.approx(torchs_kl(space, batch.allowed, before, after).item(), rel=1e-4)


def test_conjugate_gradients_solves_each_runs_system():
    rng = np.random.default_rng(0)
    roots, target = rng.normal(size=(3, 16, 5)), rng.normal(size=(3, 16)).astype(np.float32)
    matrices, target[2] = roots @ roots.swapaxes(1, 2) + np.eye(16), 0
    x = conjugate_gradients(
        lambda v: (matrices @ v[:, :, None])[:, :, 0].astype(np.float32),
        target,
        Layout.no_steps(3),
        12,
    )
    np.testing.assert_allclose(x, np.linalg.solve(matrices, target[:, :, None])[:, :, 0], atol=1e-4)


@pytest.mark.parametrize("network", NETWORKS)
@pytest.mark.parametrize("env", ["cartpole", "pendulum"])
@pytest.mark.parametrize("max_kl", [0.001, 0.02])
def test_a_natural_step_has_the_kl_that_was_asked_for(env, max_kl, network):
    line = f"env={env} env.max_episode_steps=30 update=natural natural.max_kl={max_kl} baseline=mean {network}"
    learner, batch, objective, theta, outputs_at = setting_up(line)
    rates, gradient = learner.learning_rates(), objective.gradient(batch.outputs)
    logged = learner.rule.update(objective, batch.outputs, gradient, rates, np.array([1]))["kl"][0]
    moved = torch.tensor(learner.policy.state()["network/parameters"][0]).double()
    space = learner.policy.actions
    if space.logits:
        measured = torchs_kl(space, batch.allowed, outputs_at(theta), outputs_at(moved))
    else:
        before, after = (Normal(z[:, 0], z[:, 1].exp()) for z in map(outputs_at, (theta, moved)))
        measured = kl_divergence(before, after).mean()
    assert 0.75 * max_kl < logged <= max_kl and logged == pytest.approx(measured.item(), rel=1e-3)
    assert (moved - theta).numpy() @ gradient[0, objective.network.columns] > 0


def test_a_natural_step_that_cannot_gain_is_undone():
    learner, batch, objective, theta, _ = setting_up("update=natural baseline=mean")
    downhill = -objective.gradient(batch.outputs)
    metrics = learner.rule.update(
        objective, batch.outputs, downhill, learner.learning_rates(), np.array([1])
    )
    assert (
        metrics["kl"] == 0 and (learner.policy.state()["network/parameters"] == theta.numpy()).all()
    )


@each_case
@pytest.mark.parametrize("bonus", [0, 0.3])
def test_the_clipped_slope_equals_autograds(line, bonus):
    learner, batch, objective, theta, outputs_at = setting_up(f"{line} entropy_bonus={bonus}")
    rng, terms = np.random.default_rng(0), objective.terms
    terms.weights[:] = rng.normal(size=len(terms.weights))
    objective.slopes(batch.outputs)
    old = (terms.log_probs + rng.normal(0, 0.3, len(terms.weights))).astype(np.float32)

    def surrogate(at):
        allowed = torch.tensor(batch.allowed) if batch.allowed.size else None
        distribution = Distribution(learner.policy.actions, outputs_at(at), allowed)
        ratio = (distribution.log_prob(torch.tensor(batch.actions)) - torch.tensor(old)).exp()
        w = torch.tensor(terms.weights)
        each = torch.minimum(w * ratio, w * ratio.clamp(0.8, 1.2)) + bonus * distribution.entropy()
        return each.sum() / len(batch.lengths)

    expected = torch.func.grad(surrogate)(theta)
    own = ClippedTerms(
        *terms[:6], old, np.array([0.2]), np.empty_like(old), new_plan(1), np.zeros((1, 2))
    )
    clipped = dataclasses.replace(objective, slopes_at=clipped_slopes, terms=own)
    gradient = clipped.gradient(batch.outputs)[0, objective.network.columns]
    assert 0 < own.counts[0, 0] < own.counts[0, 1] == len(old)
    log_ratios = terms.log_probs - old
    assert own.plan["kl"][0] == pytest.approx((np.expm1(log_ratios) - log_ratios).sum(), 1e-3)
    np.testing.assert_allclose(gradient, expected, rtol=1e-3, atol=1e-5)


def parameters_of(run):
    return read_checkpoint(run.directory).tensors["policy/network/parameters"]


@pytest.mark.parametrize(
    "more", [*NETWORKS, "env=pendulum env.max_episode_steps=10 loss._target_=ideas.LogitPenalty"]
)
def test_one_clipped_pass_is_the_batch_update(train, more):
    line = f"experiment=plain updates=3 entropy_bonus=0.1 optimizer=sgd lr=1e-5 {more}"
    (plain,), (start,) = train(line), train(f"{line} lr=1e-30")
    (one,) = train(f"{line} update=clipped clipped.epochs=1 clipped.minibatches=1")
    moved = parameters_of(plain) - parameters_of(start)
    assert abs(moved).max() > 1e-4
    np.testing.assert_allclose(parameters_of(one), parameters_of(plain), atol=1e-7)
    # To first order, an epoch of M minibatches at 1/M of the rate is that step too.
    (many,) = train(f"{line} lr=2.5e-6 update=clipped clipped.epochs=1 clipped.minibatches=4")
    assert np.linalg.norm(parameters_of(many) - parameters_of(plain)) < 0.05 * np.linalg.norm(moved)


def test_clipped_passes_end_at_the_kl_limit(train):
    line = "experiment=plain update=clipped lr=0.001 updates=3 clipped.minibatches=2 clipped.epochs=60 clipped.epsilon=9"
    free, held = (
        train(f"{line} clipped.max_kl={limit}")[0].update_log["train/kl"]
        for limit in ("null", 0.01)
    )
    assert free[0] > 0.1 and 0.005 < held.min() <= held.max() < 0.02


def test_the_critics_steps_take_the_minibatches_in_turn():
    """A critic that is only a bias, at a rate of 1, jumps to the mean of the returns that it is shown."""
    line = "experiment=corridor_baseline update=batch critic.lr=1 critic.minibatches=3"
    for steps, last_turn in ((2, 1), (4, 0)):
        learner = learner_for(f"{line} critic.gradient_steps={steps}")
        batch, estimator = learner.collect(), learner.estimator
        estimator.fit(batch, returns := estimator.estimate(batch).returns)
        np.testing.assert_allclose(
            estimator.estimate(batch).baseline, returns[last_turn::3].mean(), 1e-5
        )


@pytest.mark.parametrize("rule", ["natural", "clipped"])
@pytest.mark.parametrize(("unit", "pay"), [(1e-6, 1e6), (1e6, 1e-6)])
def test_the_general_recipes_learn_at_any_scale(train, rule, unit, pay):
    task = f"env=gym env.id=toys:Cue-v0 +env.kwargs.unit={unit} +env.kwargs.pay={pay}"
    (run,) = train(f"experiment={rule} {task} steps_per_update=200 steps=10000")
    log = read_table(run.directory / "updates.csv")
    assert run.final_return > 4.8 * pay and log["train/kl"].max() > 1e-3
    assert rule == "natural" or 0 < log["train/clipped_share"].max() < 1


@pytest.mark.parametrize("path", ["env.compiled=true", "env.compiled=false"])
def test_a_group_shares_its_start_and_its_baseline(path):
    line = f"experiment=plain shared_start=true group_size=2 episodes_per_update=6 baseline=leave_one_out {path}"
    learner = learner_for(line, seeds=[0, 1])
    batch = learner.collect()
    estimate, first = learner.estimator.estimate(batch), batch.t == 0
    starts = batch.observations[first].reshape(6, 2, -1)
    assert (starts[:, 0] == starts[:, 1]).all() and len(np.unique(starts[:, 0], axis=0)) == 6
    partners = estimate.returns[first].reshape(6, 2)[:, ::-1].ravel()
    np.testing.assert_allclose(estimate.baseline[first], partners, rtol=1e-6)


GRPO = "experiment=plain shared_start=true group_size=4 weights._target_=ideas.Grpo"


def test_grpo_standardises_each_groups_returns():
    learner = learner_for(f"{GRPO} gamma=1")
    batch = learner.collect()
    returns = batch.episode_returns.reshape(2, 4)
    scores = (returns - returns.mean(1, keepdims=True)) / returns.std(1, ddof=1, keepdims=True)
    weights = learner.estimator.estimate(batch).weights
    np.testing.assert_allclose(weights, scores.ravel().repeat(batch.lengths), atol=1e-5)


def test_variance_covers_groups_and_users_weights(train, command, refusal):
    train(f"{GRPO} updates=3 output_dir=run")
    assert "multiple" in refusal("variance run --trust --batch-size 6")
    command("variance run --trust --batches 8")
    rows = {
        (row["returns"], row["baseline"]): float(row["variance"])
        for row in csv_rows("run/variance.csv")
    }
    assert rows["to_go", "mean"] == pytest.approx(
        rows["to_go", "leave_one_out"] * (3 / 4) ** 2, rel=1e-3
    )
    assert any("ideas.Grpo" in name for _, name in rows)


def test_a_critics_errors_alone_do_not_move_the_policy():
    """Acrobot pays −1 at every step, and no episode ends within 20."""
    learner = learner_for(
        "experiment=clipped env=acrobot env.max_episode_steps=20 steps_per_update=60"
    )
    batch, estimator = learner.collect(), learner.estimator
    estimator.fit(batch, estimator.estimate(batch).returns)
    learner.backend.threads.finish()
    estimate = estimator.estimate(batch)
    assert np.ptp(estimate.returns - estimate.baseline) > 0 and not estimate.weights.any()
    batch.rewards[7] = 0
    assert estimator.estimate(batch._replace()).weights.std() == pytest.approx(1, 1e-4)
