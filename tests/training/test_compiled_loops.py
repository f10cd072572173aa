"""Loops that run without Python give the bits that they give with it."""

import math

import pytest
from gymnasium import spaces
from helpers import assert_same_run

from pgrun.envs import Dynamics, register, uniform
from pgrun.training import loop
from pgrun.updates import minibatches

TINY = "experiment=textbook env.max_episode_steps=20 episodes=1000 cores=1"


@pytest.mark.parametrize(
    "more",
    [
        "lr_decay=true normalize_observations=true baseline=running stop_at=19",
        "update=per_step entropy_bonus=0.01 returns=discounted_to_go clip_grad_norm=1",
        "baseline=value critic.gradient_steps=3 critic.minibatches=2 critic.gae_lambda=0.9",
        "baseline=leave_one_out episodes_per_update=2 returns=total normalize_advantages=true",
        "baseline=value num_seeds=3 stop_at=18.5",
    ],
)
def test_a_replay_changes_no_bit(train, monkeypatch, more):
    replayed, prepared = [], loop.prepared
    monkeypatch.setattr(loop, "prepared", lambda calls: replayed.append(calls) or prepared(calls))
    quick = train(f"{TINY} {more}")
    assert 0 < len(replayed) < 30
    monkeypatch.setattr(loop.Loop, "_times_to_replay", lambda _: 0)
    for one, other in zip(quick, train(f"{TINY} {more}"), strict=True):
        assert_same_run(one.directory, other.directory)
        assert one.warnings == other.warnings


def _reset(state, rng, parameters):
    state[0] = uniform(rng, 0, 1)


def _step(state, action, rng, parameters):
    if state[0] < 0.01 and parameters.raises:
        raise ValueError("an unlucky start")
    return math.nan if state[0] < 0.01 else action[0], True


def _observe(state, observation, parameters):
    observation[0] = state[0]


register(
    "Unlucky-v0",
    Dynamics(_reset, _step, _observe, 1, {"raises": False}),
    spaces.Box(0, 1),
    spaces.Discrete(2),
    max_episode_steps=1,
)


@pytest.mark.parametrize(("raises", "words"), [("false", "reward was nan"), ("true", "unlucky")])
def test_a_fault_in_a_replay_is_reported_as_without_one(train, monkeypatch, raises, words):
    line = f"experiment=textbook env.id=Unlucky-v0 +env.kwargs.raises={raises} episodes=9000"
    (quick,) = train(line)
    monkeypatch.setattr(loop.Loop, "_times_to_replay", lambda _: 0)
    (slow,) = train(line)
    assert words in quick.error and quick.episodes > 2
    assert (quick.error, quick.episodes) == (slow.error, slow.episodes)


@pytest.mark.parametrize(
    "line",
    [
        "experiment=clipped steps=900 steps_per_update=60 clipped.minibatches=7 lr=0.02 env=pendulum",
        "experiment=corridor_baseline episodes=5",
    ],
)
def test_minibatches_change_no_bit_as_python(train, monkeypatch, line):
    quick = train(f"{line} num_seeds=2 cores=1")
    monkeypatch.setattr(minibatches, "_room_for", lambda *_: None)
    for one, other in zip(quick, train(f"{line} num_seeds=2 cores=1"), strict=True):
        assert_same_run(one.directory, other.directory)


def test_a_critic_that_splits_its_batch_is_not_replayed(train, monkeypatch):
    """Its parts depend on the episodes' lengths."""
    monkeypatch.setattr(loop, "prepared", None)
    line = "env=cartpole episodes_per_update=1 episodes=420 critic.hidden=[128,128] cores=1"
    assert train(f"{line} critic.gradient_steps=2")[0].status == "finished"
