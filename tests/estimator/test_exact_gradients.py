"""The shipped estimators against gradients worked out another way.

On the three-state chain every batch can be listed. Each becomes one run of a learner, so the
expected gradient is the probability-weighted sum of the population's rows, with no sampling.
"""

import itertools

import numpy as np
import pytest
import torch
import toys
from helpers import BASELINES, NETWORKS, gradient_of, learner_for, scores_of, set_parameters
from toys import LIMIT, NEXT, REWARD, TARGET

import pgrun
from pgrun.rollout.batch import Batch
from pgrun.store.checkpoint import read_checkpoint

GAMMA = 0.7
CHAIN = f"experiment=plain env=gym env.id=toys:Chain-v0 net=linear gamma={GAMMA}"
PLAIN = "experiment=plain"
THETA = torch.tensor([0.3, -0.6, 0.9, -0.2, 0.5, 0.1, 0.4, -0.3], dtype=torch.float64)
pytestmark = pytest.mark.usefixtures("one_thread")


@pytest.fixture(params=NETWORKS, autouse=True)
def _each_kind_of_network(request, monkeypatch):
    for name in ("CHAIN", "PLAIN"):
        monkeypatch.setitem(globals(), name, f"{globals()[name]} {request.param}")


def probabilities(theta):
    """[state, action]"""
    return (theta[:6].view(2, 3).T + theta[6:]).softmax(1)


def trajectories(state=0, t=0):
    for action in (0, 1):
        ends = NEXT[state, action] < 0 or t + 1 == LIMIT
        for rest in [[]] if ends else trajectories(NEXT[state, action], t + 1):
            yield [(state, action), *rest]


def chance(trajectory):
    return np.prod([probabilities(THETA)[step].item() for step in trajectory])


def action_values(policy, t):
    """Q[state, action] at time t, by Bellman's equation."""
    if t == LIMIT:
        return torch.zeros(3, 2, dtype=torch.float64)
    later = (policy * action_values(policy, t + 1)).sum(1)
    return torch.tensor(REWARD) + GAMMA * later[NEXT] * torch.tensor(NEXT >= 0)


def objective(theta):
    return (probabilities(theta) * action_values(probabilities(theta), 0))[0].sum()


def to_go_objective(theta):
    """Σ_t Σ_s P(s at t) Σ_a π(a|s) Q(s,a,t), with only π free: the policy gradient without γ^t."""
    fixed, total, visits = probabilities(THETA), 0, torch.eye(3, dtype=torch.float64)[0]
    moves = torch.tensor(NEXT[:, :, None] == np.arange(3), dtype=torch.float64)
    for t in range(LIMIT):
        total = total + visits @ (probabilities(theta) * action_values(fixed, t)).sum(1)
        visits = torch.einsum("s,sa,san->n", visits, fixed, moves)
    return total


def analytic(returns):
    return torch.func.grad(to_go_objective if returns == "to_go" else objective)(THETA)


def as_episodes(batches):
    episodes = [trajectory for batch in batches for trajectory in batch]
    states, actions = np.array([step for trajectory in episodes for step in trajectory]).T
    finals = np.array([NEXT[trajectory[-1]] for trajectory in episodes])
    return Batch(
        observations=np.eye(3, dtype=np.float32)[states],
        actions=actions.astype(np.float32)[:, None],
        outputs=np.full((len(states), 2), np.nan, np.float32),
        features=np.empty((len(states), 0), np.float32),
        allowed=np.empty((len(states), 0), bool),
        rewards=REWARD[states, actions].astype(np.float32),
        t=np.concatenate([np.arange(len(trajectory), dtype=np.int32) for trajectory in episodes]),
        counts=np.array([len(batch) for batch in batches]),
        lengths=np.array([len(trajectory) for trajectory in episodes]),
        episode_returns=np.zeros(len(episodes)),
        terminated=finals < 0,
        info=np.empty((len(episodes), 0)),
        final_observations=np.eye(3, dtype=np.float32)[finals],
    )


def fitted_population(line, runs):
    """With THETA in every row, and a baseline that has already learned something."""
    learner, earlier = (
        learner_for(line, seeds=[0] * runs),
        as_episodes([list(trajectories())] * runs),
    )
    set_parameters(learner, THETA)
    for _ in range(5):
        learner.estimator.baseline.fit(earlier, learner.estimator.estimate(earlier).returns)
    return learner


def test_the_chain_is_a_fair_test():
    assert {len(trajectory) for trajectory in trajectories()} == {2, 3}
    assert sum(map(chance, trajectories())) == pytest.approx(1)
    assert (analytic("to_go") - analytic("total")).abs().max() > 0.03


@pytest.mark.parametrize("n", [2, 3])
@pytest.mark.parametrize("baseline", BASELINES)
@pytest.mark.parametrize("returns", ["total", "to_go", "discounted_to_go"])
def test_expected_gradient(returns, baseline, n):
    batches = list(itertools.product(trajectories(), repeat=n))
    learner = fitted_population(f"{CHAIN} returns={returns} baseline={baseline}", len(batches))
    episodes = as_episodes(batches)
    estimate = learner.estimator.estimate(episodes)
    assert (abs(estimate.baseline).max() > 0.5) == (baseline != "none")

    chances = torch.tensor([np.prod([chance(one) for one in batch]) for batch in batches])
    expected = analytic(returns) * ((n - 1) / n if baseline == "mean" else 1)
    torch.testing.assert_close(
        chances @ gradient_of(learner, episodes, False), expected, atol=2e-6, rtol=0
    )


def test_a_users_baseline_adds_no_bias():
    learner = fitted_population(
        f"{CHAIN} returns=discounted_to_go baseline._target_=ideas.TimeBaseline", 1
    )
    mean = sum(
        chance(one) * gradient_of(learner, as_episodes([[one]]), False)[0] for one in trajectories()
    )
    torch.testing.assert_close(mean, analytic("total"), atol=2e-6, rtol=0)


@pytest.mark.parametrize(
    "path",
    [
        "episodes_per_update=400",
        "episodes_per_update=400 env.compiled=false",
        "steps_per_update=1000",
    ],
)
def test_sampled_gradients_average_to_the_exact_one(path):
    learner = learner_for(
        f"{CHAIN} returns=discounted_to_go baseline=leave_one_out {path}", range(40)
    )
    set_parameters(learner, THETA)
    gradients = gradient_of(learner, learner.collect())
    error = gradients.std(0) / 40**0.5
    assert (
        error.max() < 0.006 and ((gradients.mean(0) - analytic("total")).abs() <= 4 * error).all()
    )


@pytest.mark.parametrize(("compiled", "n"), [("true", 5000), ("false", 500)])
def test_gaussian_gradient_has_its_closed_form(compiled, n):
    """J = −Σ ((μ − target)² + σ²), so ∂J/∂μ = −2 (μ − target) and ∂J/∂log σ = −2σ²."""
    line = f"{PLAIN} env=gym env.id=toys:Aim-v0 net=linear baseline=leave_one_out env.compiled={compiled}"
    learner = learner_for(f"{line} episodes_per_update={n}", range(30))
    mean, std = torch.tensor([1.0, 0.2]), torch.tensor([0.5, 1.5])
    set_parameters(learner, torch.cat([torch.zeros(2), mean, std.log()]))
    slope = -2 * (mean - torch.tensor(TARGET))
    gradients = gradient_of(learner, learner.collect())
    error = gradients.std(0) / 30**0.5
    assert error.max() < 0.2
    assert ((gradients.mean(0) - torch.cat([slope, slope, -2 * std**2])).abs() <= 4 * error).all()


def test_rollout_frequencies_match_the_scored_probabilities():
    line = f"{PLAIN} env=acrobot net=small init.output_scale=0 init.bias=[0.5,-1,1] episodes_per_update=300"
    learner = learner_for(line)
    episodes = learner.collect()
    scored = scores_of(learner, episodes)[0].exp()
    for action, expected in enumerate(torch.tensor([0.5, -1, 1]).softmax(0)):
        taken = episodes.actions[:, 0] == action
        torch.testing.assert_close(scored[taken], expected.expand(int(taken.sum())))
        assert taken.mean() == pytest.approx(expected.item(), abs=0.005)


@pytest.mark.parametrize("bootstrap", [False, True])
@pytest.mark.parametrize("gae_lambda", [0, 0.6, 1])
def test_gae_is_the_discounted_sum_of_td_errors(gae_lambda, bootstrap):
    line = f"{CHAIN} baseline=value critic.gae_lambda={gae_lambda} critic.bootstrap={bootstrap}"
    every = list(trajectories())
    episodes = as_episodes([every])
    estimate = fitted_population(line, 1).estimator.estimate(episodes)
    values = np.split(estimate.baseline, episodes.layout.first_steps[1:])
    expected, by_state = (
        [],
        dict(zip(episodes.observations.argmax(1).tolist(), estimate.baseline, strict=True)),
    )
    for trajectory, own in zip(every, values, strict=True):
        final = NEXT[trajectory[-1]]
        following = [*own[1:], by_state[final] if bootstrap and final >= 0 else 0]
        errors = [
            REWARD[step] + GAMMA * after - now
            for step, now, after in zip(trajectory, own, following, strict=True)
        ]
        expected += [
            sum((GAMMA * gae_lambda) ** k * e for k, e in enumerate(errors[t:]))
            for t in range(len(errors))
        ]
    assert not episodes.terminated.all()
    np.testing.assert_allclose(estimate.returns - estimate.baseline, expected, atol=1e-5)


@pytest.mark.parametrize(
    ("baseline", "tolerance"), [("running", 1e-5), ("linear", 0.02), ("value", 0.02)]
)
def test_learned_baselines_converge_to_the_mean_return(baseline, tolerance):
    learner, episodes = (
        learner_for(f"{CHAIN} baseline={baseline}"),
        as_episodes([list(trajectories())]),
    )
    estimator = learner.estimator
    assert not estimator.estimate(episodes).baseline.any(), "read before fitting"
    for _ in range(300):
        estimator.baseline.fit(episodes, estimator.estimate(episodes).returns)
    estimate = estimator.estimate(episodes)
    cell = episodes.t if baseline == "running" else 3 * episodes.t + episodes.observations.argmax(1)
    for key in np.unique(cell):
        fitted = estimate.baseline[cell == key]
        assert abs(fitted - estimate.returns[cell == key].mean()).max() < tolerance


def test_entropy_bonus_adds_the_entropys_gradient():
    episodes = as_episodes([list(trajectories())])
    plain, bonus = (
        gradient_of(fitted_population(f"{CHAIN} entropy_bonus={b}", 1), episodes, False)[0]
        for b in (0, 0.5)
    )

    def entropy(theta):
        return torch.tensor(episodes.observations).double().sum(0) @ torch.special.entr(
            probabilities(theta)
        ).sum(1)

    expected = 0.5 * torch.func.grad(entropy)(THETA) / len(episodes.lengths)
    torch.testing.assert_close(bonus - plain, expected, atol=1e-6, rtol=0)


def test_a_users_loss_term_adds_its_gradient():
    episodes = as_episodes([list(trajectories())])
    plain, extra = (
        gradient_of(fitted_population(line, 1), episodes, False)[0]
        for line in (CHAIN, f"{CHAIN} loss._target_=ideas.LogitPenalty +loss.weight=2")
    )

    def penalty(theta):
        return (
            2
            * (torch.tensor(episodes.observations).double() @ theta[:6].view(2, 3).T + theta[6:])
            .square()
            .sum()
        )

    torch.testing.assert_close(
        plain - extra, torch.func.grad(penalty)(THETA) / len(episodes.lengths), atol=1e-5, rtol=0
    )


@pytest.mark.parametrize("update", ["batch", "per_step"])
def test_one_update_follows_the_textbook_pseudocode(train, update):
    line = f"{CHAIN} returns=discounted_to_go optimizer=sgd lr=0.5 episodes_per_update=1 episodes=1 update={update}"
    learner = learner_for(line)
    episodes, start = (
        learner.collect(),
        torch.tensor(learner.policy.state()["network/parameters"][0]).double(),
    )
    theta, rewards = start, episodes.rewards.tolist()
    for t, (seen, action) in enumerate(zip(episodes.observations, episodes.actions, strict=True)):
        to_go = sum(GAMMA**k * reward for k, reward in enumerate(rewards[t:]))
        score = torch.func.grad(
            lambda p, s=seen, a=action: probabilities(p)[s.argmax(), int(a[0])].log()
        )
        theta = theta + 0.5 * GAMMA**t * to_go * score(theta if update == "per_step" else start)

    trained = pgrun.load(train(line)[0].directory, trust=True).network
    torch.testing.assert_close(
        torch.nn.utils.parameters_to_vector(trained.parameters()), theta.float()
    )


def test_the_corridor_baseline_is_the_books_algorithm(train):
    """Sutton and Barto's REINFORCE with baseline, on the episodes that pgrun plays."""
    line = f"experiment=corridor_baseline {PLAIN.split()[1]}"
    learner, w = learner_for(line), 0.0
    theta = np.array(learner.settings.init.bias)
    for number in range(4):
        learner.counters.episodes[:] = number
        set_parameters(learner, [0, 0, *theta])
        actions = learner.collect().actions[:, 0].astype(int)
        for t, action in enumerate(actions):
            delta = -(len(actions) - t) - w
            w += 2**-6 * delta
            theta = theta + 2**-9 * delta * (
                np.eye(2)[action] - np.exp(theta) / np.exp(theta).sum()
            )

    saved = read_checkpoint(train(f"{line} episodes=4")[0].directory).tensors
    np.testing.assert_allclose(saved["policy/network/parameters"][2:], theta, rtol=1e-4)
    assert saved["estimator/baseline/network/parameters"][-1] == pytest.approx(w, rel=1e-4) != 0


def test_a_loss_term_sees_each_steps_own_time(train):
    toys.TimeSpy.times.clear()
    line = f"{CHAIN} update=per_step episodes_per_update=1 episodes=1 loss._target_=toys.TimeSpy"
    (run,) = train(line)
    assert toys.TimeSpy.times == [list(range(run.steps)), *([t] for t in range(run.steps))]
