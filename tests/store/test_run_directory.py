"""What a run leaves on disk, as other programs read it."""

import json
import re
import subprocess
import sys
import urllib.request
from pathlib import Path

import numpy as np
import pytest
import tensorboard_data_server
from helpers import ROOT, board_scalars, python, score_of, start, summary, wait_until
from hypothesis import given
from hypothesis import strategies as st
from tensorboard.compat.proto.event_pb2 import Event

from pgrun.store import events
from pgrun.store.tables import read_table


def test_logs_agree_with_each_other(train):
    (run,) = train("episodes=130 eval_every=64 output_dir=run")
    assert (
        Path("run/episodes.csv")
        .read_text()
        .startswith("episode,steps,episode_return,episode_length\n")
    )
    episodes, updates = read_table(Path("run/episodes.csv")), read_table(Path("run/updates.csv"))
    assert episodes["episode"].tolist() == list(range(1, 137)), "rounded up to whole batches"
    assert (episodes["steps"] == episodes["episode_length"].cumsum()).all()
    assert (updates["steps"] == episodes["steps"][7::8]).all()
    facts = summary("run")
    assert (facts["status"], facts["episodes"], facts["steps"]) == (
        "finished",
        136,
        episodes["steps"][-1],
    )
    assert (
        facts["final_return"]
        == run.final_return
        == pytest.approx(
            score_of(episodes["episode_return"], episodes["episode_length"].astype(int).tolist())
        )
    )

    assert board_scalars("run", "episode/return") == list(
        zip(episodes["steps"], episodes["episode_return"], strict=True)
    )
    documented = (ROOT / "docs/metrics.md").read_text()
    for tag in list(updates)[3:]:
        logged = np.isfinite(updates[tag])
        np.testing.assert_allclose(
            board_scalars("run", tag), np.c_[updates["steps"], updates[tag]][logged], rtol=1e-5
        )
        assert f"`{tag}`" in documented


def test_stop_at_waits_for_a_hundred_episodes(train):
    (early,) = train("experiment=plain stop_at=1")
    (later,) = train("stop_at=100")
    returns = read_table(later.directory / "episodes.csv")["episode_return"]
    assert early.episodes == 104 and returns[-108:-8].mean() < 100 <= returns[-100:].mean()


@given(
    st.lists(st.integers(0, 2**55), min_size=1, max_size=5),
    st.text("abé/", min_size=1, max_size=200),
)
def test_event_records_parse_with_tensorboards_protos(steps, tag):
    values = np.arange(2.0 * len(steps)).reshape(-1, 2)
    content = events.scalars([tag, "other"], np.array(steps), values, 12.5)
    for step, row, record in zip(
        steps, values, np.frombuffer(content, np.uint8).reshape(len(steps), -1), strict=True
    ):
        event = Event.FromString(record[12:-4].tobytes())
        assert (event.step, event.wall_time) == (step, 12.5)
        assert [(v.tag, v.simple_value) for v in event.summary.value] == [
            (tag, row[0]),
            ("other", row[1]),
        ]


@pytest.mark.parametrize("fast_loader", ["true", "false"])
def test_the_real_tensorboard_shows_one_clean_curve(train, command, fast_loader):
    """Even a server that was watching, and had read steps that the resume then replays."""
    if fast_loader == "true" and not tensorboard_data_server.server_binary():
        pytest.skip("TensorBoard has no fast loader for this platform")
    train("-m lr=0.01,0.02 num_seeds=2 episodes=16 output_dir=sweep")
    run = Path("sweep/lr_0.01/seed_0")
    earlier = (run / "checkpoint.safetensors").read_bytes()
    command("resume sweep episodes=64")
    arguments = (
        f"--logdir sweep --host 127.0.0.1 --port 0 --reload_interval 1 --load_fast {fast_loader}"
    )
    server = subprocess.Popen(
        [Path(sys.executable).with_name("tensorboard"), *arguments.split()],
        stderr=subprocess.PIPE,
        text=True,
    )
    try:
        address = next(
            found[0]
            for line in server.stderr
            if (found := re.search(r"http://127\.0\.0\.1:\d+", line))
        )

        def get(path):
            opener = urllib.request.build_opener(urllib.request.ProxyHandler({}))
            try:
                return json.load(opener.open(f"{address}/data/{path}"))
            except urllib.error.HTTPError:
                return []

        def matches_the_csv():
            shown = get(f"plugin/scalars/scalars?run={run.relative_to('sweep')}&tag=episode/return")
            return [step for _, step, _ in shown] == read_table(run / "episodes.csv")[
                "steps"
            ].tolist()

        wait_until(matches_the_csv, 30)
        (run / "checkpoint.safetensors").write_bytes(earlier)
        (run / "summary.json").unlink()
        command("resume", run, "episodes=40")
        wait_until(matches_the_csv, 30)

        assert sorted(Path(name).as_posix() for name in get("runs")) == [
            f"lr_{lr}{seed}" for lr in (0.01, 0.02) for seed in ("", "/seed_0", "/seed_1")
        ]
        assert get("plugin/scalars/scalars?run=lr_0.02&tag=across_seeds/mean")
        query = urllib.parse.quote('{"allowedStatuses": ["STATUS_UNKNOWN"], "sliceSize": 10}')
        groups = get(f"plugin/hparams/session_groups?request={query}")["sessionGroups"]
        assert sorted(group["hparams"]["lr"] for group in groups) == [0.01, 0.01, 0.02, 0.02]
        # On Windows, HParams looks for metrics under the run's name plus a backslash, and finds none.
        assert sys.platform == "win32" or all(
            "final_return" in [m["name"]["tag"] for m in group["metricValues"]] for group in groups
        )
    finally:
        server.terminate()
        server.wait()


@pytest.mark.skipif(sys.platform != "linux", reason="reads /proc")
@pytest.mark.parametrize("path", ["", "net.compiled=false", "env.compiled=false"])
def test_memory_follows_the_steps_taken_not_the_time_limit(path):
    """By the process's address space, which counts any library's arrays, touched or not."""
    line = f"experiment=plain baseline=running returns=discounted_to_go episodes=32 cores=1 plot=false {path}"
    code = f"""
import pathlib, pgrun, re
for limit in ("500", "1e9"):
    assert pgrun.train([*"{line}".split(), "env.max_episode_steps=" + limit])[0].status == "finished"
    print(re.search("VmPeak:.*", pathlib.Path("/proc/self/status").read_text())[0])
"""
    before, after = map(int, re.findall(r"VmPeak:\s*(\d+) kB", python(code)))
    assert after - before < 100_000


@pytest.mark.parametrize("compiled", ["true", "false"])
def test_an_endless_episode_fails_before_memory_does(train, monkeypatch, compiled):
    monkeypatch.setattr("pgrun.rollout.batch.MAX_BATCH_VALUES", 100_000)
    (run,) = train(f"env=pendulum env.max_episode_steps=1e9 env.compiled={compiled} cores=1")
    assert run.status == "failed" and "env.max_episode_steps" in run.error


def test_the_critic_is_measured_against_the_monte_carlo_return(train):
    """With a critic that starts at 0 and hardly moves, each λ has the same policy and the same V."""
    line = "experiment=plain baseline=value lr=1e-30 critic.lr=1e-30 critic.normalize_returns=true updates=2"
    logs = [
        read_table(train(f"{line} critic.gae_lambda={x}")[0].directory / "updates.csv")
        for x in (0, 1)
    ]
    # After one batch V is its targets' mean, which at λ=0 is the reward of 1: a poor guess at G.
    assert logs[0]["train/baseline_fit"][1] < 0.2 < 0.5 < logs[1]["train/baseline_fit"][1]
    assert logs[1]["train/critic_loss"][0] == pytest.approx(0.5), "of standardised targets"


def test_a_pipe_that_closes_at_once_loses_no_file():
    process = start("num_seeds=2 episodes=16 plot=false output_dir=run")
    process.stdout.close()
    assert process.wait() == 0 and Path("run/results.csv").exists()
