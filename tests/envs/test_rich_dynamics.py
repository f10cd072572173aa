"""Compiled dynamics with parameters, Discrete observations, masks and logged values; and tables."""

import math

import gymnasium as gym
import numpy as np
import pytest
from helpers import learner_for, settings_for
from numba.core import event

from pgrun.envs import Dynamics, exponential, poisson, register
from pgrun.envs.builtin import tables
from pgrun.envs.catalogue import inspect_env
from pgrun.envs.dynamics import with_changes
from pgrun.kernels.link import kernel
from pgrun.messages import UsageError
from pgrun.store.tables import read_table

CELL, MOVES = range(2)
LADDER = "experiment=plain env=gym env.id=test_rich_dynamics:Ladder-v0"


def reset(state, rng, ladder):
    state[CELL] = ladder.start


def step(state, action, rng, ladder):
    state[CELL] += action[0]
    state[MOVES] += 1
    return ladder.size * ladder.pay[int(action[0])], state[CELL] >= 4


def observe(state, observation, ladder):
    observation[0] = state[CELL]


def mask(state, allowed, ladder):
    allowed[0], allowed[1] = False, not ladder.is_broken


register(
    "Ladder-v0",
    Dynamics(
        reset, step, observe, state_size=2, mask=mask, logged={"moves": MOVES},
        parameters={"start": 1, "size": 1.0, "pay": [0.0, 1.0], "is_broken": False},
    ),
    gym.spaces.Discrete(4, start=1),
    gym.spaces.Discrete(2),
    max_episode_steps=30,
)  # fmt: skip


@pytest.mark.parametrize("compiled", ["true", "false"])
def test_parameters_masks_states_and_logs_have_their_known_values(train, compiled):
    line = f"{LADDER} env.action_mask=true env.compiled={compiled} episodes=8"
    line += " +env.kwargs={start:2,size:3,pay:[0,0.5]}"
    learner = learner_for(line)
    assert bool(learner.env.dynamics) == (compiled == "true")
    batch = learner.collect()
    np.testing.assert_equal(batch.observations, np.tile(np.eye(4)[1:3], (8, 1)))
    np.testing.assert_equal(batch.final_observations, np.eye(4)[[3] * 8])
    np.testing.assert_equal(batch.allowed, [[False, True]] * 16)
    table = read_table(train(line)[0].directory / "episodes.csv")
    assert table["episode_return"].tolist() == [3] * 8 and table["info/moves"].tolist() == [2] * 8


def test_other_parameters_compile_nothing():
    learner_for(LADDER).collect()
    with event.install_recorder("numba:compile") as compiles:
        batch = learner_for(f"{LADDER} +env.kwargs.size=7 +env.kwargs.start=3.0").collect()
    assert not compiles.buffer and batch.episode_returns.tolist() == [7] * 8


@pytest.mark.parametrize(
    ("change", "expected"),
    [
        ("sise=2", "no parameter sise. Did you mean size?"),
        ("start=1.5", "start must be a whole number"),
        ("size=wide", "size must be a number"),
        ("pay=3", "pay must be a 1-dimensional list"),
        ("is_broken=2", "true or false"),
        ("start=9", "observe wrote 9, which is not in Discrete"),
    ],
)
def test_a_parameter_that_does_not_fit_is_refused(refusal, change, expected):
    assert expected in refusal(f"{LADDER} +env.kwargs.{change}")


def test_a_parameter_needs_a_name_that_code_can_read():
    with pytest.raises(UsageError, match="Rename the parameter 'lambda'"):
        with_changes({"lambda": 1.0}, {})


def test_a_compiled_mask_must_allow_something(train):
    (run,) = train(f"{LADDER} env.action_mask=true +env.kwargs.is_broken=true episodes=8")
    assert "allows no action" in run.error


@pytest.mark.parametrize("mean", [0, 0.3, 4, 250.5])
def test_poisson_has_its_probabilities(mean):
    rng, draw, count = np.zeros(1, np.uint64), kernel(poisson), 20_000
    seen = np.bincount([draw(rng, float(mean)) for _ in range(count)], minlength=400)
    exact = [math.exp(k * math.log(mean or 1e-300) - mean - math.lgamma(k + 1)) for k in range(400)]
    assert abs(seen.cumsum() / count - np.cumsum(exact)).max() < 1.63 / math.sqrt(count)


@np.errstate(over="ignore")
def test_exponential_has_its_quantiles():
    rng, shares = np.zeros(1, np.uint64), np.array([0.1, 0.5, 0.9])
    draws = [exponential(rng, 3.0) for _ in range(8000)]
    np.testing.assert_allclose(np.quantile(draws, shares), -3 * np.log(1 - shares), rtol=0.08)


def facts_of(line):
    return inspect_env(settings_for(f"env=gym env.id={line}").env)


TABLES = [
    "FrozenLake-v1",
    "FrozenLake8x8-v1 +env.kwargs.is_slippery=false",
    "Taxi-v4 +env.kwargs.is_rainy=true",
    "CliffWalkingSlippery-v1",
]


@pytest.mark.parametrize("line", TABLES)
def test_a_table_steps_as_gymnasium_does_on_the_same_draw(line, monkeypatch):
    settings, dynamics = settings_for(f"env=gym env.id={line}").env, facts_of(line).dynamics
    env, table = (
        gym.make(settings.id, **settings.kwargs).unwrapped,
        type("T", (), dynamics.parameters),
    )
    draws, state = np.random.default_rng(0), np.zeros(1)
    env.reset(seed=0)
    for drawn in draws.random(3000):
        monkeypatch.setattr(tables, "uniform", lambda _, low, high, u=drawn: u * high)
        env.np_random = type("Fixed", (), {"random": lambda u=drawn: u})
        dynamics.reset(state, None, table)
        assert state[0] == env.reset()[0]
        env.s = state[0] = draws.integers(env.observation_space.n)
        action = draws.integers(env.action_space.n)
        following, reward, terminated, _, info = env.step(action)
        assert dynamics.step(state, [action], None, table) == (reward, terminated)
        assert state[0] == following
        if "action_mask" in info:
            dynamics.mask(state, allowed := np.ones(6, bool), table)
            assert allowed.tolist() == info["action_mask"].tolist()


def test_compiled_taxi_replays_in_gymnasium():
    batch = learner_for("experiment=plain env=gym env.id=Taxi-v4 env.action_mask=true").collect()
    env, states = gym.make("Taxi-v4").unwrapped, batch.observations.argmax(1)
    env.reset(seed=0)
    for at in np.flatnonzero(batch.t[1:]):
        env.s = states[at]
        following, reward, _, _, info = env.step(int(batch.actions[at, 0]))
        assert (following, reward) == (states[at + 1], batch.rewards[at])
        assert info["action_mask"].tolist() == batch.allowed[at + 1].tolist()


@pytest.mark.parametrize(
    "line",
    [
        "Taxi-v4 +env.kwargs.fickle_passenger=true",
        "FrozenLake-v1 +env.kwargs.map_name=null",
        "FrozenLake-v1 +env.kwargs.desc._target_=gymnasium.envs.toy_text.frozen_lake.generate_random_map",
        "FrozenLake-v1 env.log_info=[prob]",
    ],
)
def test_what_a_table_cannot_hold_is_left_to_gymnasium(line):
    assert facts_of(line).dynamics is None
