"""eval, load, export and variance."""

import json
import sys
from pathlib import Path

import gymnasium as gym
import numpy as np
import pytest
import torch
import toys
from helpers import csv_rows, learner_for, python, set_parameters

import pgrun
from pgrun.saved.variance import noise_of
from pgrun.store.checkpoint import read_checkpoint
from pgrun.training.snapshots import Snapshots


def evaluation(folder):
    return json.loads(Path(folder, "eval.json").read_text())


def test_eval_plays_the_chosen_policy_on_fresh_episodes(train, command, refusal):
    (run,) = train("episodes=400 output_dir=run")
    command("eval run --episodes 30")
    last = evaluation("run")
    assert len(last["returns"]) == last["episodes"] == 30 and last["mean_return"] == pytest.approx(
        np.mean(last["returns"])
    )
    assert last["interval"][0] <= last["mean_return"] <= last["interval"][1]
    assert last["mean_return"] > 0.8 * run.final_return > 100
    command("eval run --episodes 30 --checkpoint 0")
    assert evaluation("run")["mean_return"] < 50
    assert "0, 40, 80" in refusal("eval run --checkpoint 41")


def test_eval_of_a_sweep_equals_each_run_alone(train, command, refusal):
    train("-m episodes=16 net=small,linear num_seeds=3 output_dir=sweep")
    command("eval sweep --episodes 60 --greedy")
    assert len(list(Path("sweep").rglob("eval.json"))) == 6
    together = evaluation("sweep/net_small/seed_2")
    Path("sweep/net_small/seed_2/eval.json").unlink()
    command("eval sweep/net_small/seed_2 --episodes 60 --greedy")
    assert evaluation("sweep/net_small/seed_2") == together
    assert "holds 6 runs" in refusal("export sweep --output p.pt2")


def test_the_best_policy_survives_a_collapse(train, command):
    runs = train("experiment=textbook lr=0.02 num_seeds=16 episodes=600")
    peaks = [read_checkpoint(run.directory).kept["best"].score for run in runs]
    collapsed = max(zip(runs, peaks, strict=True), key=lambda pair: pair[1] - pair[0].final_return)[
        0
    ].directory
    scores = []
    for which in ("best", "last"):
        command(f"eval --episodes 20 --checkpoint {which}", collapsed)
        scores.append(evaluation(collapsed)["mean_return"])
    assert scores[0] > 2 * scores[1]


def test_the_best_policy_earned_the_peak():
    """The score rises for as long as a collapsed policy beats the episodes that drop out."""
    learner = learner_for("experiment=plain episodes_per_update=10")
    snapshots, batch = Snapshots(learner, [None]), learner.collect()
    for value in [10] * 10 + [200] * 5 + [15] * 10:
        played = batch._replace(episode_returns=np.full(10, float(value)))
        set_parameters(learner, value)
        learner.counters.add(played)
        snapshots.consider_best(played)
    (kept,) = snapshots.of(np.array([0]))
    assert set(kept["best"].tensors["network/parameters"]) == {200} and kept["best"].score > 100


def test_a_bad_run_does_not_stop_a_sweeps_evaluation(train, command):
    train("episodes=8 num_seeds=3 output_dir=sweep")
    Path("sweep/seed_1/checkpoint.safetensors").write_bytes(b"damaged")
    output = command("eval sweep --episodes 2", status=2).output
    assert output.count("seed_1 was not evaluated") == 1
    assert [path.parent.name for path in sorted(Path().rglob("eval.json"))] == ["seed_0", "seed_2"]


def test_eval_of_a_read_only_run_prints_its_result(train, command, monkeypatch):
    def refuse(*_):
        raise PermissionError(13, "Permission denied")

    train("episodes=8 output_dir=run")
    monkeypatch.setattr("os.replace", refuse)  # root may write anywhere
    output, errors = command("eval run --episodes 2")
    assert "mean return" in output and "printed but not saved" in errors


@pytest.mark.parametrize("suffix", ["gif", "mp4"])
def test_video(train, command, suffix):
    import imageio.v2 as imageio

    train("episodes=8 output_dir=run")
    command(f"eval run --episodes 1 --video film.{suffix}")
    frames = imageio.mimread(f"film.{suffix}", memtest=False)
    assert 0.7 * evaluation("run")["returns"][0] <= len(frames) <= evaluation("run")["returns"][0]
    assert frames[0].shape[:2] == (400, 600)


def test_named_code_is_imported_only_with_trust(train, command, refusal):
    Path("stranger.py").write_text("import toys\nopen('ran', 'w').close()\n")
    train("env=gym env.id=stranger:Cue-v0 net._target_=toys.NoisyNet updates=1 output_dir=run")
    Path("ran").unlink()
    del sys.modules["stranger"]
    for line in ("eval run", "variance run", "resume run updates=2"):
        assert "'stranger', 'toys.NoisyNet'" in refusal(line)
    assert "run 'toys.NoisyNet'." in refusal("export run --output p.pt2")
    with pytest.raises(pgrun.UsageError, match="trust"):
        pgrun.load("run")
    command("report run")
    assert not Path("ran").exists()
    command("eval run --trust")
    assert Path("ran").exists()


def test_a_loaded_policy_acts_as_training_did(train, command):
    train(
        "env=gym env.id=toys:Spy-v0 +env.kwargs.sees=nested +env.kwargs.does=box updates=5 output_dir=run"
    )
    toys.Spy.actions.clear()
    toys.Spy.seeds.clear()
    command("eval run --trust --greedy --episodes 1")
    policy, env = pgrun.load("run", trust=True), toys.Spy("nested", "box")
    played, (observation, _) = list(toys.Spy.actions), env.reset(seed=toys.Spy.seeds[0])
    assert isinstance(policy, torch.nn.Module) and len(played) == 4
    for expected in played:
        np.testing.assert_allclose(
            action := policy.act(observation, greedy=True), expected, atol=1e-5
        )
        observation = env.step(action)[0]


def test_a_loaded_policy_samples_its_distribution_under_a_mask(train):
    train(
        "experiment=plain env=acrobot init.output_scale=0 init.bias=[1,0,5] lr=1e-12 updates=1 output_dir=run"
    )
    policy, observation = pgrun.load("run"), np.zeros(6)
    torch.manual_seed(0)
    actions = [
        policy.act(observation, action_mask=np.array([1, 1, 0], np.int8)) for _ in range(2000)
    ]
    assert np.bincount(actions) / 2000 == pytest.approx([0.731, 0.269], abs=0.03)
    assert policy.act(observation, greedy=True) == 2


@pytest.mark.parametrize(
    ("env_id", "suffix"), [("Pendulum-v1", "pt2"), ("Taxi-v4 env.action_mask=true", "onnx")]
)
def test_an_export_acts_the_same_without_pgrun(train, command, env_id, suffix):
    if suffix == "onnx" and sys.version_info >= (3, 15):
        pytest.importorskip("onnxruntime")
    train(f"env=gym env.id={env_id} init.output_scale=9 updates=2 output_dir=run")
    for name, flag in (("greedy", "--greedy"), ("sampling", "")):
        command(f"export run --output {name}.{suffix} {flag}")
    policy, env = pgrun.load("run"), gym.make(env_id.split()[0])
    starts = [env.reset(seed=seed) for seed in range(20)]
    inputs = {"observation": np.array([observation for observation, _ in starts])}
    if "mask" in env_id:
        inputs["action_mask"] = np.array([info["action_mask"] for _, info in starts], bool)
    np.savez("inputs", **inputs)
    run = {
        "pt2": "import torch; act = lambda f: torch.export.load(f).module()(*map(torch.tensor, x.values()))",
        "onnx": "import onnxruntime as o; act = lambda f: o.InferenceSession(f).run(None, x)[0]",
    }[suffix]
    code = (
        f"import sys, numpy; sys.modules['pgrun'] = None; x = dict(numpy.load('inputs.npz')); {run}"
    )
    greedy, sampled = json.loads(
        python(f"{code}; print([act(f + '.{suffix}').tolist() for f in ('greedy', 'sampling')])")
    )
    np.testing.assert_allclose(
        greedy, [policy.act(o, True, info.get("action_mask")) for o, info in starts], atol=1e-5
    )
    assert sampled != greedy and all(
        env.action_space.contains(np.array(a, env.action_space.dtype)) for a in sampled
    )


@pytest.mark.filterwarnings("error::UserWarning")
def test_export_names_the_wrappers(train, command):
    train(
        "updates=1 env.wrappers=[{_target_:gymnasium.wrappers.FrameStackObservation,stack_size:2}] output_dir=run"
    )
    output = command("export run --trust --output p.pt2").output
    assert "FrameStackObservation(stack_size=2)" in output and "[batch, 2, 4]" in output


def test_noise_measures_have_known_answers():
    rng = np.random.default_rng(0)
    noise = rng.normal(size=(1000, 50))
    result = noise_of(
        "", "", np.eye(50)[0] + np.eye(50)[1] + 0.5 * noise, np.eye(50)[0] + 0.5 * noise
    )
    for (value, low, high), truth in zip(
        (result.variance, result.signal_to_noise, result.agreement),
        (12.5, 2 / 12.5, 0.5**0.5),
        strict=True,
    ):
        assert low < truth < high and value == pytest.approx(truth, rel=0.06)


def test_variance_compares_every_estimator(train, command):
    train(
        "experiment=plain episodes=400 baseline._target_=ideas.TimeBaseline +baseline.lr=1 loss._target_=ideas.LogitPenalty output_dir=run"
    )
    command("variance run --trust --batches 40 --batch-size 4")
    rows = {
        (row["returns"], row["baseline"]): float(row["variance"])
        for row in csv_rows("run/variance.csv")
    }
    assert len(rows) == 3 * 7 + 1 and Path("run/variance.png").exists()
    assert rows["total", "none"] > rows["to_go", "none"] > rows["to_go", "ideas.TimeBaseline"]
    assert rows["to_go", "mean"] == pytest.approx(
        rows["to_go", "leave_one_out"] * (3 / 4) ** 2, rel=1e-3
    )
