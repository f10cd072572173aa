"""Compiled dynamics against Gymnasium's, and users' own dynamics."""

import dataclasses
from pathlib import Path

import gymnasium as gym
import numpy as np
import pytest
import toys
from gymnasium.utils.env_checker import check_env
from helpers import learner_for, python, set_parameters, settings_for

from pgrun.envs import integer, normal, register, uniform
from pgrun.envs.builtin import COMPILED
from pgrun.envs.catalogue import inspect_env
from pgrun.kernels.link import kernel
from pgrun.messages import UsageError

CLASSIC = {
    "CartPole-v1": [2.5, 3, 0.22, 3],
    "pgrun/CartPolePositions-v0": [2.5, 3, 0.22, 3],
    "Acrobot-v1": [np.pi, np.pi, 12, 28],
    "Pendulum-v1": [10, 8],
    "MountainCar-v0": [1.2, 0.07],
    "MountainCarContinuous-v0": [1.2, 0.07],
}


def dynamics_of(env_id):
    return inspect_env(settings_for(f"env=gym env.id={env_id}").env).dynamics


def test_every_compiled_environment_is_compared():
    assert {dynamics_of(env_id) for env_id in CLASSIC} == set(COMPILED.values())


@pytest.mark.parametrize(("env_id", "extent"), CLASSIC.items())
def test_each_step_equals_gymnasiums(env_id, extent):
    dynamics, env, rng = dynamics_of(env_id), gym.make(env_id).unwrapped, np.random.default_rng(0)
    step, observe = kernel(dynamics.step), kernel(dynamics.observe)
    env.action_space.seed(0)
    endings = 0
    for _ in range(3000):
        env.reset(seed=0)
        state, action = rng.uniform(-1, 1, len(extent)) * extent, env.action_space.sample()
        env.state = state.copy()
        expected, reward, terminated, _, _ = env.step(action)
        ours = step(state, np.array(action, float).reshape(-1), np.zeros(1, np.uint64))
        observe(state, observation := np.zeros_like(expected))
        np.testing.assert_allclose(observation, expected, rtol=1e-5, atol=1e-6)
        assert ours == (pytest.approx(reward, rel=1e-6), terminated)
        endings += terminated
    assert endings > 50 or env_id == "Pendulum-v1"


@pytest.mark.parametrize("env_id", CLASSIC)
def test_starts_span_gymnasiums_range(env_id):
    dynamics, env, stream = dynamics_of(env_id), gym.make(env_id).unwrapped, np.zeros(1, np.uint64)
    reset, ours, theirs = kernel(dynamics.reset), np.zeros((2000, dynamics.state_size)), []
    for seed, state in enumerate(ours):
        reset(state, stream)
        env.reset(seed=seed)
        theirs.append(env.state)
    quantiles = [np.quantile(states, [0, 0.5, 1], axis=0) for states in (ours, theirs)]
    assert (abs(quantiles[0] - quantiles[1]) <= 0.05 * np.ptp(theirs, axis=0)).all()


def test_a_compiled_rollout_replays_in_gymnasium():
    episodes, env = (
        learner_for("experiment=plain episodes_per_update=40").collect(),
        gym.make("CartPole-v1").unwrapped,
    )
    for index, first in enumerate(episodes.layout.first_steps):
        stop = first + episodes.lengths[index]
        env.reset(seed=0)
        env.state = episodes.observations[first].astype(float)
        following = [*episodes.observations[first + 1 : stop], episodes.final_observations[index]]
        for at, expected in zip(range(first, stop), following, strict=True):
            observation, _, terminated, _, _ = env.step(int(episodes.actions[at, 0]))
            np.testing.assert_allclose(observation, expected, atol=1e-3)
            assert terminated == (at == stop - 1)


@pytest.mark.parametrize("right", [2 - 2**0.5, 0.3])
def test_corridor_has_the_books_values(right):
    learner = learner_for("experiment=corridor episodes_per_update=40000")
    set_parameters(learner, [0, 0, np.log(1 - right), np.log(right)])
    value = -2 * (2 - right) / (right * (1 - right))  # from the three Bellman equations
    assert learner.collect().episode_returns.mean() == pytest.approx(value, rel=0.02)


def test_corridor_recipe_starts_at_five_percent():
    actions = learner_for("experiment=corridor episodes_per_update=2000").collect().actions
    assert actions.mean().item() == pytest.approx(0.05, abs=0.003)


@np.errstate(over="ignore")
def test_random_draws_have_the_right_distributions():
    rng = np.zeros(1, np.uint64)
    draws = np.array([(uniform(rng, 2, 4), normal(rng), integer(rng, 3)) for _ in range(5000)])
    np.testing.assert_allclose(draws.mean(0), [3, 0, 1], atol=0.05)
    np.testing.assert_allclose(draws.var(0), [1 / 3, 1, 2 / 3], rtol=0.06)


@pytest.mark.filterwarnings("ignore:.*WARN")
@pytest.mark.parametrize("env_id", ["catch:Catch-v0", "toys:Aim-v0", "pgrun/ShortCorridor-v0"])
def test_plain_functions_make_a_valid_gymnasium_environment(env_id):
    check_env(gym.make(env_id).unwrapped, skip_render_check=True)


def test_dynamics_may_not_use_global_randomness():
    with pytest.raises(UsageError, match="rng"):
        kernel(lambda state: np.random.rand())


def test_users_dynamics_are_bounds_checked():
    with pytest.raises(IndexError):
        kernel(toys.one_hot)(np.array([5.0]), np.zeros(3, np.float32))


def test_an_edit_in_another_file_takes_effect():
    Path("rules.py").write_text("import prices\ndef pay(x):\n    return prices.double(x)\n")
    code = "import rules; from pgrun.kernels.link import kernel as k; f = k(rules.pay); print(f(1), len(f.stats.cache_hits))"
    outputs = []
    for factor in (2, 2, 30):
        Path("prices.py").write_text(f"FACTOR = {factor}\ndef double(x):\n    return FACTOR * x\n")
        outputs.append(python(code).split())
    assert outputs == [["2", "0"], ["2", "1"], ["30", "0"]]


def test_each_kind_of_processor_has_its_own_files_in_the_cache():
    Path("rules.py").write_text("def pay(x):\n    return x + 1\n")
    code = "import llvmlite.binding as b, rules; {}; from pgrun.kernels.link import kernel as k; print(k(rules.pay).py_func.__qualname__)"
    assert python(code.format("pass")) != python(
        code.format("b.get_host_cpu_name = lambda: 'other'")
    )


def test_kernels_run_with_nowhere_to_cache():
    Path("rules.py").write_text("def pay(x):\n    return x + 1\n")
    Path("__pycache__").touch()  # files where directories should be: not even root can write there
    code = "import rules; from pgrun.kernels.link import kernel as k; f = k(rules.pay); print(f(1), f.stats.cache_path)"
    blocked = str(Path("__pycache__").absolute())
    assert python(
        code, {"HOME": blocked, "XDG_CACHE_HOME": blocked, "NUMBA_CACHE_DIR": ""}
    ).split() == ["2", "None"]


def test_what_the_digest_cannot_see_into_is_not_cached():
    code = "import rules; from pgrun.kernels.link import kernel as k; print(k(rules.pay)())"
    for price in (1, 70):
        Path("rules.py").write_text(
            f"import enum\nclass Pay(enum.IntEnum):\n    STEP = {price}\ndef pay():\n    return Pay.STEP + 0\n"
        )
        assert int(python(code)) == price


@pytest.mark.parametrize(
    ("name", "mistake", "expected"),
    [
        ("observe", lambda state, observation: state, "return nothing"),
        ("step", lambda *_: (True, 0.5), "(reward, terminated)"),
    ],
)
def test_mistakes_in_dynamics_are_named_before_compiling(refusal, name, mistake, expected):
    dynamics = dataclasses.replace(dynamics_of("toys:Chain-v0"), **{name: mistake})
    register(f"Wrong_{name}-v0", dynamics, gym.spaces.Box(0, 1, (3,)), gym.spaces.Discrete(2))
    assert expected in refusal(f"env=gym env.id=Wrong_{name}-v0")
