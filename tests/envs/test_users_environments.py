"""Environments as people write them give the right result under the default settings."""

import json
import random
import signal
import sys
import time
from pathlib import Path
from random import uniform

import everyday
import gymnasium as gym
import numpy as np
import pytest
import torch
import toys
from helpers import (
    assert_same_run,
    learner_for,
    posix_only,
    settings_for,
    shell,
    start,
    summary,
    wait_until,
)
from numpy.random import normal

import pgrun
from pgrun.envs import Dynamics, register
from pgrun.envs.actions import flat_mask
from pgrun.envs.catalogue import inspect_env
from pgrun.kernels.link import kernel
from pgrun.store.checkpoint import read_checkpoint
from pgrun.store.tables import read_table

E = "experiment=plain env=gym env.id=everyday:"


def returns(run):
    return read_table(Path(getattr(run, "directory", run), "episodes.csv"))[
        "episode_return"
    ].tolist()


def evaluated(folder):
    return json.loads(Path(folder, "eval.json").read_text())["returns"]


@pytest.mark.parametrize("source", ["numpy", "python", "torch", "space", "unseeded", "default_rng"])
def test_other_generators_follow_the_runs_seed(train, command, source):
    def generators():
        return random.getstate(), np.random.get_state()[1].tolist(), torch.get_rng_state().tolist()

    line, before = f"{E}Noisy +env.kwargs.source={source}", generators()
    runs = train(f"{line} episodes=24 num_seeds=3 cores=2")
    assert len({value for run in runs for value in returns(run)}) == 3 * 24
    train(f"{line} episodes=8 seed=1 cores=1 output_dir=part")
    command("resume part episodes=24 --trust")
    (shared,) = train(f"{line} episodes=24 seed=1 cores=2 env.stateless=true")
    assert returns("part") == returns(shared) == returns(runs[1])
    assert generators() == before


@pytest.mark.parametrize("more", ["", "eval_every=8", "steps_per_update=24", "num_seeds=3"])
def test_a_data_set_is_seen_once_and_in_order(train, more):
    for run in train(f"{E}Rows episodes=40 cores=2 {more}"):
        assert returns(run) == list(range(1, 41))


def test_the_banner_names_the_setting_when_cores_are_idle(command):
    for line, expected in (
        (f"{E}Base", True),
        (f"{E}Base num_seeds=2", False),
        (f"{E}Base episodes_per_update=1", False),
        ("env.compiled=false", False),
    ):
        output = command(f"{line} updates=1 cores=2 plot=false").output
        assert ("env.stateless=true uses" in output) == expected


def test_a_false_word_is_caught_by_a_replay(train):
    (run,) = train(f"{E}Rows env.stateless=true")
    assert (run.status, run.episodes) == ("failed", 0) and "different rewards" in run.error


@pytest.mark.parametrize(
    ("line", "expected"),
    [
        ("env.id=LunarLander-v3 env.wrappers=[gymnasium.wrappers.FlattenObservation]", True),
        ("env.id=LunarLander-v3 env.wrappers=[everyday.Bonus]", False),
        ("env.id=LunarLander-v3 env.wrappers=[gymnasium.wrappers.NormalizeReward]", False),
        ("env.id=LunarLander-v3 env.stateless=false", False),
        ("env.id=BipedalWalker-v3", False),
        ("env.id=toys:Chain-v0 env.compiled=false", True),
    ],
)
def test_what_is_known_to_be_stateless(line, expected):
    if "toys:" not in line:
        pytest.importorskip("Box2D")
    assert inspect_env(settings_for(f"env=gym {line}").env).is_stateless == expected


@posix_only
def test_an_environment_that_opens_only_once(train):
    runs = train(f"{E}Exclusive updates=2 cores=2") + train(
        f"{E}Exclusive updates=2 cores=1 num_seeds=2"
    )
    assert [run.status for run in runs] == ["finished"] * 3


def test_state_dict_is_checkpointed_as_of_the_last_whole_batch(train, command):
    line = f"{E}SavedRows env.wrappers=[everyday.Bonus] episodes=32 eval_every=8 eval_episodes=2"
    Path("fail").touch()
    assert train(f"{line} output_dir=run")[0].episodes == 16
    errors = command("resume run --trust").errors
    assert "created anew" not in errors
    assert_same_run("run", train(line)[0].directory)


def test_state_that_is_not_saved_is_named(train, command):
    (run,) = train(f"{E}SavedRows +env.kwargs.unsavable=true")
    assert run.episodes == 0 and "state_dict holds a builtin_function" in run.error
    train(f"{E}Rows episodes=8 output_dir=run")
    assert "Rows is created anew" in command("resume run episodes=16 --trust").errors
    train(f"{E}Rows episodes=8 env.wrappers=[everyday.Bonus] output_dir=wrapped")
    assert command("resume wrapped episodes=16 --trust").errors.startswith("Rows is created anew")


def test_seeds_do_not_share_a_modules_state(train):
    for run in train(f"{E}SharedRows episodes=8 num_seeds=3 cores=2"):
        assert returns(run) == list(range(1, 9))


def test_a_draw_on_import_repeats():
    Path("drawn.py").write_text(
        "import everyday, numpy\nPAY = numpy.random.random()\n"
        "class Drawn(everyday.Base):\n    def reward(self, action):\n        return PAY\n"
    )
    for name in "ab":
        shell(f"env=gym env.id=drawn:Drawn updates=1 plot=false output_dir={name}")
    assert returns("a") == returns("b")


@posix_only
def test_a_batch_that_swallowed_the_interruption_is_not_kept():
    process = start(f"{E}Swallows plot=false output_dir=run")
    wait_until(Path("hanging").exists)
    process.terminate()
    assert process.wait(60) == -signal.SIGTERM and returns("run") == [0] * 24


def test_a_run_needs_the_variables_that_it_was_trained_with(train, command, refusal, monkeypatch):
    for level in (1, 2):
        train(f"{E}Base updates=1 +hydra.job.env_set.LEVEL={level} output_dir=runs/{level}")
    assert "Runs that differ in code.$LEVEL may be different tasks" in command("report runs").output
    run = min(Path("runs").rglob("summary.json")).parent
    for line in (f"eval {run} --trust", f"resume {run} updates=2 --trust"):
        assert "Set LEVEL" in refusal(line)
    monkeypatch.setenv("LEVEL", "1")
    command(f"resume {run} updates=2 --trust")
    assert "$LEVEL" in summary(run)["sources"]


def test_an_episode_with_no_limit_runs_to_its_end(train):
    (run,) = train(f"{E}PaysAtTheEnd +env.kwargs.length=1500 baseline=value updates=1")
    assert run.final_return == 1 and run.config["env"]["max_episode_steps"] is None


def never_ends(state, action, rng):
    return 0.0, False


@pytest.mark.parametrize("path", ["compiled", "torch", "gymnasium"])
def test_an_endless_episode_stops_the_run(train, monkeypatch, path):
    dynamics = Dynamics(toys.start_at_zero, never_ends, toys.one_hot, 1)
    register(f"Endless_{path}-v0", dynamics, gym.spaces.Box(0, 1, (1,)), gym.spaces.Discrete(2))
    for module in ("compiled", "gym_episode"):  # the kernel keeps the real guard
        monkeypatch.setattr(f"pgrun.rollout.{module}.ENDLESS_STEPS", 50)
    flags = f"net.compiled={path != 'torch'} env.compiled={path != 'gymnasium'}"
    (run,) = train(f"env=gym env.id=Endless_{path}-v0 net=linear episodes_per_update=1 {flags}")
    assert run.status == "failed" and "without ending. Set env.max_episode_steps" in run.error


@pytest.mark.parametrize("name", ["MaskInInfo", "MaskByMethod", "MaskInDict", "NestedMask"])
def test_masks_bind_in_training_and_evaluation(train, command, name):
    errors = command(f"{E}{name} updates=1 plot=false output_dir=off").errors
    assert "Add env.action_mask=true" in errors and summary("off")["final_return"] < 0
    (run,) = train(f"{E}{name} env.action_mask=true updates=2 output_dir=run")
    command("eval run --trust --episodes 5")
    assert set(returns(run)) == set(evaluated("run")) == {0}


def test_the_order_of_a_dicts_mask_is_never_guessed():
    choices = gym.spaces.MultiDiscrete([2, 3])
    assert flat_mask(choices, [None, everyday.only(1)]).tolist() == [1, 1, 0, 1, 0]
    with pytest.raises(pgrun.UsageError, match="as a dict"):
        flat_mask(gym.spaces.Dict({"b": choices[1], "a": choices[1]}), [everyday.only(0)] * 2)


def test_masks_bind_in_act_and_export(train, command):
    train(f"{E}MaskInDict env.action_mask=true updates=1 output_dir=run")
    command("export run --trust --output p.pt2")
    policy, exported = pgrun.load("run", trust=True), torch.export.load("p.pt2").module()
    for option in [0, 1, 2] * 5:
        seen = {"seen": np.ones(1, np.float32), "action_mask": everyday.only(option)}
        flat = gym.spaces.flatten(policy.observation_space, seen)
        mask = torch.tensor(seen["action_mask"][None])
        assert policy.act(seen) == exported(torch.tensor(flat[None]), mask) == option
    train(f"{E}NestedMask env.action_mask=true updates=1 output_dir=nested")
    env, policy = everyday.NestedMask(), pgrun.load("nested", trust=True)
    seen, info = env.reset()
    assert not any(env.reward(policy.act(seen, action_mask=info["action_mask"])) for _ in range(9))


def test_a_class_or_factory_needs_no_registration(train, refusal):
    assert train(f"{E}Base +env.kwargs.length=5 updates=1")[0].steps == 40
    assert train(f"{E}base_factory updates=1 env.max_episode_steps=1")[0].steps == 8
    assert "at 200 steps" in refusal(f"{E}short_mountain_car env.max_episode_steps=400")
    assert "Did you mean Base?" in refusal(f"{E}Baze")
    assert "+env.kwargs.NAME" in refusal(f"{E}Noisy")
    assert "not a gymnasium.Env" in refusal(f"{E}only +env.kwargs.option=1")


@pytest.mark.parametrize(
    "line", ["env.wrappers=[gymnasium.wrappers.NormalizeObservation]", f"{E}normalised_cartpole"]
)
def test_a_wrapper_that_normalises_observations_is_refused(refusal, line):
    assert "normalize_observations=true" in refusal(line)


@pytest.mark.parametrize(
    ("wrappers", "pay"),
    [
        ("G.NormalizeReward", 1),
        ("{_target_:G.ClipReward,max_reward:0.5},G.NormalizeReward", 1),
        ("{_target_:G.ClipReward,max_reward:0.5},G.RecordEpisodeStatistics,G.NormalizeReward", 0.5),
    ],
)
def test_the_games_own_return_is_logged(wrappers, pay):
    line = (
        f"env.max_episode_steps=15 env.wrappers=[{wrappers.replace('G.', 'gymnasium.wrappers.')}]"
    )
    batch = learner_for(line).collect()
    assert (batch.episode_returns == pay * batch.lengths).all() and (batch.rewards != pay).any()


def pays_the_action(state, action, rng):
    return action[0], True


def test_compiled_dynamics_get_whole_numbers():
    dynamics = Dynamics(toys.start_at_zero, pays_the_action, toys.one_hot, 1)
    register("Whole-v0", dynamics, gym.spaces.Box(0, 1, (1,)), gym.spaces.Box(0, 9, (1,), np.int64))
    compiled, as_python = (
        learner_for(f"env=gym env.id=Whole-v0 env.compiled={flag}").collect().rewards
        for flag in (True, False)
    )
    assert (compiled == as_python).all() and len(set(compiled)) > 2


GENERATOR = np.random.default_rng()


@pytest.mark.parametrize(
    "draw",
    [lambda: uniform(0, 1), lambda: normal(), lambda: random.random(), lambda: GENERATOR.random()],
)
def test_dynamics_may_not_draw_from_elsewhere(draw):
    with pytest.raises(pgrun.UsageError, match="rng"):
        kernel(draw)


def test_an_environment_that_exits_is_a_failed_run(command):
    errors = command(
        f"{E}Misbehaves +env.kwargs.how=exit plot=false output_dir=run", status=1
    ).errors
    assert "sys.exit" in errors and summary("run")["status"] == "failed"
    assert read_checkpoint(Path("run")).counts[0] == 24


@posix_only
@pytest.mark.parametrize(
    ("how", "more"),
    [
        ("crash", "+env.kwargs.only_workers=true env.stateless=true"),
        ("hang", "+env.kwargs.only_workers=true env.stateless=true"),
        ("hang", ""),
        ("hang", "num_seeds=2"),
    ],
)
def test_a_crash_or_a_hang_ends_within_seconds(how, more):
    process = start(f"{E}Misbehaves +env.kwargs.how={how} {more} cores=2 plot=false output_dir=run")
    try:
        if how == "hang":
            wait_until(Path("hanging").exists)
            process.send_signal(signal.SIGTERM)
        else:
            wait_until(lambda: any(Path("run").glob("events*")))
        began = time.monotonic()
        assert process.wait(60) == (1 if how == "crash" else -signal.SIGTERM)
        assert time.monotonic() - began < 15
    finally:
        process.kill()
    folder = next(Path("run").rglob("checkpoint.safetensors")).parent
    assert read_checkpoint(folder).counts[0] == len(returns(folder)) > 0
    assert summary(folder)["status"] == ("failed" if how == "crash" else "interrupted")


@pytest.mark.parametrize("name", ["NoInfo", "OldReset", "OldStep"])
def test_the_old_interface_gets_one_line(command, name):
    errors = command(f"{E}{name} plot=false", status=1).errors
    assert "must return (observation, info)" in errors and "Traceback" not in errors


def test_other_mistakes_get_one_line_with_the_fix(train, refusal):
    advice = refusal(f"{E}WithWords").split("'")[1]
    assert train(f"{E}WithWords {advice} updates=1")[0].status == "finished"
    assert "'stack_size'" in refusal("env.wrappers=[gymnasium.wrappers.FrameStackObservation]")
    assert "env.id=ale_py:ALE/Pong-v5" in refusal("env=gym env.id=ALE/Pong-v5")


def test_a_wrappers_argument_may_be_an_object(train, refusal):
    by = "{_target_:numpy.array,_args_:[[1,2]]}"
    name = "{_target_:math.pow,_args_:[2],_partial_:true}"
    train(
        f"{E}Base env.wrappers=[{{_target_:everyday.Shifted,by:{by},name:{name}}}] updates=1 output_dir=run"
    )
    array, function = everyday.Shifted.given[-1]
    assert array.tolist() == [1, 2] and function(3) == 8
    assert "'numpy.array', 'math.pow'" in refusal("eval run")


def test_tensors_that_require_grad(train):
    (run,) = train(f"{E}NeedsGrad updates=2")
    assert run.status == "finished" and {0, 2, 4, 6} >= set(returns(run)) > {2}


def test_mujocos_word_on_gymnasiums_own_models_is_not_repeated(monkeypatch, command):
    """As MuJoCo 3.17 and later warn whenever HalfCheetah's model is loaded."""
    handlers, mujoco = [print], type(sys)("mujoco")
    mujoco.__spec__, mujoco.get_mju_user_warning = object(), lambda: handlers[-1]
    mujoco.set_mju_user_warning = handlers.append
    mujoco.Model = lambda: (
        handlers[-1]("settotalmass is deprecated") or gym.make("CartPole-v1").unwrapped
    )
    for name in ("mujoco", "gymnasium.envs.mujoco.pretend"):
        monkeypatch.setitem(sys.modules, name, mujoco)
    spec = gym.envs.registration.EnvSpec("Pretend-v0", "gymnasium.envs.mujoco.pretend:Model")
    monkeypatch.setitem(gym.registry, spec.id, spec)
    printed = command("env.id=Pretend-v0 updates=1 cores=1 plot=false")
    assert "deprecated" not in "".join(printed) and handlers[-1] is print


def test_generators_that_an_environment_leaves_alone_are_seeded_once_a_batch(monkeypatch):
    from pgrun.envs import instance
    from pgrun.plugins import generators

    seeded, learner = [], learner_for(f"{E}Base episodes_per_update=8")
    monkeypatch.setattr(
        instance, "seed_globals", lambda key: seeded.append(key) or generators.seed_globals(key)
    )
    assert len(learner.collect().lengths) == 8 and len(seeded) == 1
