"""Ways in which learning can be wrong while the curves still rise."""

import numpy as np
import pytest
import torch
import toys
from gymnasium import spaces
from helpers import gradient_of, learner_for, scores_of, set_parameters, settings_for

import pgrun
from pgrun.envs.catalogue import inspect_env
from pgrun.envs.observations import observation_flattener
from pgrun.estimator.weights import normalised
from pgrun.kernels.randomness import derived_seed
from pgrun.store.checkpoint import read_checkpoint
from pgrun.store.tables import read_table

TOY = "experiment=plain env=gym env.id=toys:"
BOTH_PATHS = pytest.mark.parametrize("path", ["env.compiled=true", "env.compiled=false"])
pytestmark = pytest.mark.usefixtures("one_thread")


@pytest.fixture
def spy():
    toys.Spy.actions.clear()
    toys.Spy.seeds.clear()
    return toys.Spy


@BOTH_PATHS
def test_termination_on_the_last_step_wins_over_truncation(path):
    episodes = learner_for(f"{TOY}Chain-v0 episodes_per_update=100 {path}").collect()
    last = episodes.lengths.cumsum() - 1
    ends = (
        toys.NEXT[episodes.observations[last].argmax(1), episodes.actions[last, 0].astype(int)] < 0
    )
    assert (episodes.terminated == ends).all()
    assert set(ends[episodes.lengths == toys.LIMIT]) == {True, False}


def test_no_filler_step_and_no_shared_array():
    episodes = learner_for(f"{TOY}Counter-v0 episodes_per_update=2").collect()
    assert episodes.observations[:, 0].tolist() == [0, 1, 2, 0, 1, 2]
    assert episodes.final_observations.tolist() == [[3], [3]]


def test_an_episode_may_outgrow_the_buffers():
    episodes = learner_for(
        f"{TOY}Counter-v0 +env.kwargs.length=2500 env.max_episode_steps=1e9 episodes_per_update=1"
    ).collect()
    assert episodes.observations[:, 0].tolist() == list(range(2500))


@BOTH_PATHS
def test_a_step_count_takes_whole_consecutive_episodes(path):
    by_steps = learner_for(f"experiment=plain steps_per_update=700 {path}", range(3)).collect()
    by_count = learner_for(f"experiment=plain episodes_per_update=100 {path}", range(3)).collect()
    for run in range(3):
        needed = by_count.lengths[by_count.layout.runs == run].cumsum().searchsorted(700) + 1
        expected = by_count.select(100 * run + np.arange(needed), np.array([needed]))
        own = by_steps.select(
            np.flatnonzero(by_steps.layout.runs == run), by_steps.counts[run, None]
        )
        np.testing.assert_array_equal(own.observations, expected.observations)


@pytest.mark.parametrize("n", [1, 3])
def test_normalising_one_sample_or_equal_returns_gives_zero(n):
    learner = learner_for(
        f"{TOY}Spy-v0 +env.kwargs.length=1 normalize_advantages=true episodes_per_update={n}"
    )
    assert not gradient_of(learner, learner.collect()).any()


def test_normalised_advantages_are_standard_for_each_run():
    episodes = learner_for("experiment=plain", range(2)).collect()
    layout = episodes.layout
    advantages = episodes.t * 1e-12 + np.arange(2).repeat(layout.steps) * 1e-10
    for part in np.split(
        normalised(layout, *[advantages.astype(np.float32)] * 2), layout.steps[:1]
    ):
        assert (part.mean(), part.std()) == pytest.approx((0, 1), abs=1e-4)


def test_logits_200_apart_give_a_finite_gradient():
    learner = learner_for("experiment=plain net=linear entropy_bonus=0.1")
    episodes = learner.collect()  # with both actions in it
    set_parameters(learner, [0] * 8 + [100, -100])
    gradient = gradient_of(learner, episodes, just_acted=False)
    assert gradient.isfinite().all() and gradient.any()
    assert not learner.collect().actions.any()


def test_the_raw_draw_is_scored_and_a_copy_is_mapped(spy):
    learner = learner_for(f"{TOY}Spy-v0 +env.kwargs.does=box episodes_per_update=50")
    episodes = learner.collect()
    raw = episodes.actions.astype(float)
    assert (abs(raw[:, 0]) > 1).any()
    expected = [
        (6 + 4 * raw[:, 0]).clip(2, 10),
        raw[:, 1],
        5 + raw[:, 2].clip(0),
        -3 + raw[:, 3].clip(max=0),
    ]
    np.testing.assert_allclose(spy.actions, np.transpose(expected))
    log_probs, entropy = scores_of(learner, episodes)
    gaussian = torch.distributions.Normal(torch.tensor(episodes.outputs[:, :4]), 1)
    torch.testing.assert_close(log_probs, gaussian.log_prob(torch.tensor(episodes.actions)).sum(1))
    torch.testing.assert_close(entropy, gaussian.entropy().sum(1))


def test_discrete_spaces_keep_their_start(spy):
    episodes = learner_for(
        f"{TOY}Spy-v0 +env.kwargs.sees=discrete episodes_per_update=20"
    ).collect()
    assert set(spy.actions) == {-1, 0, 1}
    assert spy.actions == (episodes.actions[:, 0] - 1).tolist()
    assert (episodes.observations.sum(1) == 1).all() and episodes.observations.any(0).all()


def test_resets_get_distinct_python_seeds(spy):
    learner_for(f"{TOY}Spy-v0 episodes_per_update=50", seeds=[0, 1]).collect()
    assert len(set(spy.seeds)) == 100 and {type(seed) for seed in spy.seeds} == {int}


def test_streams_never_coincide():
    keys = {
        derived_seed(seed, purpose, index)
        for seed in range(20)
        for purpose in range(16)
        for index in range(20)
    }
    assert len(keys) == 20 * 16 * 20


@BOTH_PATHS
def test_shared_start_shares_the_reset_but_not_the_actions(path):
    learner = learner_for(f"experiment=plain shared_start=true {path}")
    first = learner.collect()
    learner.counters.add(first)
    starts = [
        np.unique(episodes.observations[episodes.t == 0], axis=0)
        for episodes in (first, learner.collect())
    ]
    assert len(starts[0]) == len(starts[1]) == 1 and (starts[0] != starts[1]).any()
    assert len(set(first.lengths)) > 3


@pytest.mark.parametrize(
    "line",
    [
        "env.compiled=true",
        "env.compiled=false",
        "env=pendulum",
        "env=pendulum net.compiled=false",
        "net._target_=toys.NoisyNet",
        "net._target_=toys.NoisyNet env.compiled=false",
    ],
)
def test_learning_scores_the_distribution_that_acted(line):
    """With a normaliser that has moved, and with dropout and batch norm."""
    learner = learner_for(f"experiment=plain normalize_observations=true {line}")
    policy = learner.policy
    earlier = learner.collect()
    policy.normaliser.update(earlier.observations, earlier.layout)
    assert (policy.normaliser.scale != 1).all()
    episodes = policy.as_seen(learner.collect())
    outputs = policy.network.forward(episodes.observations, episodes.layout)
    torch.testing.assert_close(outputs, episodes.outputs)


def test_evaluation_leaves_training_alone(train):
    line = "episodes=80 normalize_observations=true"
    plain, evaluated = train(line)[0].directory, train(f"{line} eval_every=20")[0].directory
    assert (plain / "episodes.csv").read_text() == (evaluated / "episodes.csv").read_text()
    moments = [
        read_checkpoint(run).tensors["policy/normaliser/moments"] for run in (plain, evaluated)
    ]
    assert (moments[0] == moments[1]).all()
    updates = read_table(evaluated / "updates.csv")
    assert updates["episode"][np.isfinite(updates["eval/return"])].tolist() == [24, 40, 64, 80]


@pytest.mark.parametrize(
    ("change", "mean_reward"),
    [
        ("env.id=MountainCar-v0", -1),
        ("+env.kwargs.sutton_barto_reward=true", pytest.approx(-0.05, abs=0.04)),
        ("env.wrappers=[{_target_:gymnasium.wrappers.ClipReward,max_reward:0.25}]", 0.25),
    ],
)
def test_a_changed_environment_is_the_one_played(change, mean_reward):
    assert learner_for(f"env=cartpole {change}").collect().rewards.mean().item() == mean_reward


def test_no_time_limit_and_no_threshold(train):
    (cliff,) = train(
        "experiment=plain env=gym env.id=CliffWalking-v1 episodes=1 episodes_per_update=1 init.bias=[50,0,0,0]"
    )
    assert (cliff.status, cliff.steps) == ("finished", 1000)
    (pendulum,) = train("env=pendulum updates=2")
    assert pendulum.status == "finished" and pendulum.config["env"]["solved_at"] is None
    assert inspect_env(settings_for("env=cartpole").env).solved_at == 475


@pytest.mark.parametrize("space", [name for name in toys.SPACES if name != "text"])
def test_every_kind_of_space(train, spy, space):
    (run,) = train(
        f"env=gym env.id=toys:Spy-v0 +env.kwargs.sees={space} +env.kwargs.does={space} updates=2 cores=1"
    )
    assert run.status == "finished" and len({str(action) for action in spy.actions}) > 2
    policy = pgrun.load(run.directory, trust=True)
    for greedy in (False, True):
        assert toys.SPACES[space].contains(policy.act(toys.SPACES[space].sample(), greedy=greedy))


def test_mixed_actions_are_scored_as_independent_parts():
    learner = learner_for(f"{TOY}Spy-v0 +env.kwargs.does=nested init.std=0.3")
    episodes = learner.collect()
    outputs, actions = torch.tensor(episodes.outputs), torch.tensor(episodes.actions)
    choices = torch.distributions.Categorical(logits=outputs[:, :6].view(-1, 3, 2))
    reals = torch.distributions.Normal(outputs[:, 6:9], 0.3)
    log_probs, entropy = scores_of(learner, episodes)
    expected = choices.log_prob(actions[:, :3]).sum(1) + reals.log_prob(actions[:, 3:]).sum(1)
    torch.testing.assert_close(log_probs, expected)
    torch.testing.assert_close(entropy, choices.entropy().sum(1) + reals.entropy().sum(1))


def test_action_masks_bind_acting_and_scoring():
    learner = learner_for(
        "experiment=plain env=gym env.id=Taxi-v4 env.action_mask=true init.output_scale=0 entropy_bonus=1"
    )
    episodes = learner.collect()
    allowed = torch.tensor(episodes.allowed)
    assert allowed.gather(1, torch.tensor(episodes.actions).long()).all() and not allowed.all()
    log_probs = scores_of(learner, episodes)[0]
    torch.testing.assert_close(log_probs, -allowed.sum(1).log())
    assert gradient_of(learner, episodes).isfinite().all()


@pytest.mark.parametrize(("unit", "pay"), [(1e-6, 1e6), (1e6, 1e-6)])
def test_the_general_recipe_learns_at_any_scale(train, unit, pay):
    (run,) = train(
        f"env=gym env.id=toys:Cue-v0 +env.kwargs.unit={unit} +env.kwargs.pay={pay} updates=100"
    )
    assert run.final_return > 4.8 * pay


def test_learning_rate_decays_linearly(train):
    (run,) = train("experiment=plain lr=0.01 lr_decay=true updates=4")
    assert read_table(run.directory / "updates.csv")["train/lr"].tolist() == [
        0.01,
        0.0075,
        0.005,
        0.0025,
    ]


@pytest.mark.parametrize("name", [name for name in toys.SPACES if name != "text"])
def test_observations_flatten_as_in_gymnasium(name):
    space = toys.SPACES[name]
    space.seed(0)
    for observation in (space.sample() for _ in range(20)):
        np.testing.assert_array_equal(
            observation_flattener(space)(observation), spaces.flatten(space, observation)
        )


@pytest.mark.parametrize(
    ("name", "observation"),
    [
        ("image", np.zeros((3, 2, 1))),
        ("box", np.zeros(1)),
        ("box", 0.5),
        ("discrete", -2),
        ("discrete", 0.5),
        ("multi_discrete", [[2, 1], [0, 0]]),
        ("nested", {"push": [0, 0]}),
    ],
)
def test_an_observation_that_does_not_fit_is_refused(name, observation):
    with pytest.raises(pgrun.UsageError, match="does not fit"):
        observation_flattener(toys.SPACES[name])(observation)
