"""Policies that remember: exact gradients, and every feature around them."""

import itertools

import gymnasium as gym
import numpy as np
import onnxruntime
import pytest
import torch
from helpers import assert_same_run, gradient_of, learner_for, objective_of
from torch import nn

import pgrun
from pgrun.kernels.each import Layout
from pgrun.policy.gru import CompiledGru
from pgrun.rollout.batch import Batch

GAMMA, UNITS, CUE_CHANCES = 0.8, 3, {-1: 0.3, 1: 0.7}
RECALL = (
    f"experiment=plain env=gym env.id=test_memory:Recall net=gru net.hidden=[{UNITS}] gamma={GAMMA}"
)
POSITIONS = "experiment=plain env=cartpole_positions net=gru net.hidden=[8,6]"
pytestmark = pytest.mark.usefixtures("one_thread")


def outcome(cue, t, action):
    """The cue shows only at first. At t=1 a player may give up, and at t=2 must name the cue."""
    if t == 2:
        return 2.0 * (action == (cue > 0)), True
    return (0.5, True) if (t, action) == (1, 0) else (0.1 * action, False)


class Recall(gym.Env):
    observation_space, action_space = gym.spaces.Box(-1, 1, (1,)), gym.spaces.Discrete(2)

    def reset(self, seed=None, options=None):
        self.cue, self.t = 1 if np.random.random() < CUE_CHANCES[1] else -1, 0
        return np.float32([self.cue]), {}

    def step(self, action):
        self.t += 1
        return np.float32([0]), *outcome(self.cue, self.t - 1, action), False, {}


PLAYS = [
    (cue, (first, *rest))
    for cue in CUE_CHANCES
    for first in (0, 1)
    for rest in [(0,), (1, 0), (1, 1)]
]


def walk(theta, cue, actions):
    """The play's probability and each step's memory, from the GRU's equations."""
    w_in, w_back, b_in, b_back, head, bias = theta.split([9, 27, 9, 9, 6, 2])
    h, chance, memories = torch.zeros(UNITS, dtype=theta.dtype), CUE_CHANCES[cue], []
    for t, action in enumerate(actions):
        x, back = (
            (w_in * cue * (t == 0) + b_in).view(3, -1),
            (w_back.view(9, 3) @ h + b_back).view(3, -1),
        )
        reset, keep = (x[:2] + back[:2]).sigmoid()
        h = (1 - keep) * (x[2] + reset * back[2]).tanh() + keep * h
        chance = chance * (head.view(2, 3) @ h + bias).softmax(0)[action]
        memories.append(h)
    return chance, torch.stack(memories)


def expected_return(theta):
    return sum(
        walk(theta, cue, actions)[0]
        * sum(GAMMA**t * outcome(cue, t, a)[0] for t, a in enumerate(actions))
        for cue, actions in PLAYS
    )


def as_batch(theta, plays):
    steps = [(cue, t, action) for cue, actions in plays for t, action in enumerate(actions)]
    cues, t, actions = np.array(steps).T
    return Batch(
        observations=np.float32(cues * (t == 0))[:, None], actions=np.float32(actions)[:, None],
        outputs=np.empty((len(t), 2), np.float32), allowed=np.empty((len(t), 0), bool),
        features=torch.cat([walk(theta, *play)[1] for play in plays]).float().numpy(),
        rewards=np.float32([outcome(*step)[0] for step in steps]), t=np.int32(t),
        lengths=np.array([len(actions) for _, actions in plays]), counts=np.array([len(plays)]),
        episode_returns=np.zeros(len(plays)), terminated=np.ones(len(plays), bool),
        final_observations=np.zeros((len(plays), 1), np.float32), info=np.empty((len(plays), 0)),
    )  # fmt: skip


def with_strong_weights(line):
    learner = learner_for(line)
    learner.policy.network.parameters *= 3
    return learner, torch.tensor(learner.policy.state()["network/parameters"][0]).double()


@pytest.mark.parametrize("baseline", ["none", "value"])
def test_the_expected_gradient_is_exact(baseline):
    learner, theta = with_strong_weights(f"{RECALL} returns=discounted_to_go baseline={baseline}")
    for _ in range(20):
        earlier = as_batch(theta, PLAYS)
        learner.estimator.fit(earlier, learner.estimator.estimate(earlier).returns)
    total = sum(
        walk(theta, *one)[0] * walk(theta, *other)[0]
        * gradient_of(learner, as_batch(theta, [one, other]), just_acted=False)[0]
        for one, other in itertools.product(PLAYS, repeat=2)
    )  # fmt: skip
    exact = torch.func.grad(expected_return)(theta)
    assert exact[:9].abs().max() > 0.003  # of the cue's weights, which matter only through memory
    torch.testing.assert_close(total, exact, atol=2e-6, rtol=0)


@pytest.mark.parametrize("hidden", ["[5]", "[8,37]"])
def test_the_compiled_recurrence_matches_torchs(hidden):
    layout, rng = Layout.of_episodes(np.array([40, 1, 7, 2])), np.random.default_rng(0)
    inputs, slopes = rng.normal(size=(2, 50, 2)).astype(np.float32)
    results, direction = [], None
    for compiled in ("true", "false"):
        line = f"{POSITIONS} net.hidden={hidden} net.compiled={compiled}"
        network = with_strong_weights(line)[0].policy.network
        assert isinstance(network.inner, CompiledGru) == (compiled == "true")
        if direction is None:
            direction = rng.normal(size=network.parameters.shape).astype(np.float32)
        vjp, jvp = (at := network.linearised(inputs, layout)).vjp(slopes), at.jvp(direction)
        results.append((network.forward(inputs, layout), vjp, jvp))
    for ours, theirs in zip(*results, strict=True):
        np.testing.assert_allclose(ours, theirs, atol=1e-4 * abs(theirs).max())


def test_the_critic_tells_apart_what_only_the_memory_does():
    learner, theta = with_strong_weights(f"{RECALL} baseline=value critic.gradient_steps=300")
    batch = as_batch(theta, [(1, (0, 1, 1)), (-1, (0, 1, 1))])
    learner.estimator.fit(batch, learner.estimator.estimate(batch).returns)
    last = learner.estimator.estimate(batch).baseline[batch.t == 2]
    np.testing.assert_allclose(last, [2, 0], atol=0.1)


def test_the_recorded_memory_is_the_equations():
    learner, theta = with_strong_weights(f"{RECALL} env.stateless=true")
    batch = learner.collect()
    for first, length in zip(batch.layout.first_steps, batch.lengths, strict=True):
        rows = slice(first, first + length)
        memory = walk(theta, batch.observations[first, 0], batch.actions[rows, 0].astype(int))[1]
        np.testing.assert_allclose(batch.features[rows], memory, atol=1e-6)


@pytest.mark.parametrize(
    "more",
    [
        "",
        "env.compiled=false steps_per_update=300",
        "net._target_=memory_net.Lstm env.compiled=false",
    ],
)
def test_what_is_scored_is_what_acted(more):
    line = f"{POSITIONS} {more}".replace("net=gru net.hidden=[8,6] net._", "net._")
    learner, _ = with_strong_weights(line)
    batch = learner.collect()
    assert len(set(batch.lengths)) > 2
    np.testing.assert_allclose(objective_of(learner, batch).outputs(), batch.outputs, atol=1e-4)


def test_some_steps_are_scored_after_their_whole_past():
    learner, _ = with_strong_weights(POSITIONS)
    batch = learner.collect()
    whole, steps = (
        objective_of(learner, batch),
        np.array([0, 5, 7, *(batch.layout.first_steps[3:5] + 2)]),
    )
    part = whole.select(steps, Layout.of_runs(np.array([len(steps)])))
    np.testing.assert_allclose(part.outputs(), batch.outputs[steps], atol=1e-5)
    whole.terms.weights[np.setdiff1d(np.arange(len(batch.t)), steps)] = 0
    np.testing.assert_allclose(
        part.gradient(part.outputs()), whole.gradient(batch.outputs), atol=1e-4
    )


@pytest.mark.parametrize(
    "rule",
    [
        "baseline=value critic.bootstrap=true env.max_episode_steps=12 env.compiled=false",
        "update=per_step episodes_per_update=1 baseline=value env.max_episode_steps=6",
        "update=natural natural.cg_steps=2 env.max_episode_steps=12",
        "update=clipped clipped.epochs=2 clipped.minibatches=3 env.max_episode_steps=12",
    ],
)
def test_each_rule_resumes_exactly_on_any_cores(train, command, rule):
    (whole,) = train(f"{POSITIONS} {rule} updates=4 cores=1")
    (half,) = train(f"{POSITIONS} {rule} updates=2 cores=2")
    command(f"resume {half.directory} --trust updates=4")
    assert whole.status == "finished"
    assert_same_run(whole.directory, half.directory, budget_differs=True)


def test_a_policy_learns_to_recall_and_takes_its_memory_along(train, command):
    (run,) = train(f"{RECALL} net.hidden=[8] lr=0.03 baseline=value episodes=1200 output_dir=run")
    assert run.final_return > 1.9  # without memory, at most 0.2 + 2 × 0.7
    command("eval run --episodes 4 --trust")
    command("variance run --batches 10 --batch-size 2 --trust")
    for name in ("policy.pt2", "policy.onnx"):
        assert "next_memory" in command(f"export run --output {name} --greedy --trust").output
    policy, exported = pgrun.load("run", trust=True), torch.export.load("policy.pt2").module()
    session = onnxruntime.InferenceSession("policy.onnx")
    for cue in (-1, 1):
        own, second, third = None, torch.zeros(1, 8), np.zeros((1, 8), np.float32)
        for seen in np.float32([[[cue]], [[0]], [[0]]]):
            action, own = policy.act(seen[0], greedy=True, memory=own)
            from_pt2, second = exported(torch.tensor(seen), second)
            from_onnx, third = session.run(None, {"observation": seen, "memory": third})
        assert action == from_pt2.item() == from_onnx.item() == (cue > 0)


class Forgetful(nn.Linear):
    memory_size = 4

    def __init__(self, observation_shape, num_outputs):
        super().__init__(*observation_shape, num_outputs)

    def forward(self, observations, memory):
        return super().forward(observations)


def test_a_module_with_a_memory_must_return_it(train):
    (run,) = train("experiment=plain env=cartpole_positions net._target_=test_memory.Forgetful")
    assert "[batch, memory_size]" in run.error and "(2, 2) and (2, 4)" in run.error
