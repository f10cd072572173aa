"""File systems that refuse flock, as some Lustre and NFS mounts do."""

import errno
import os
import platform
from pathlib import Path
from unittest.mock import Mock

import pytest

from pgrun.store import locks
from pgrun.store.directory import holding

pytest.importorskip("fcntl", reason="Windows always has locks")

RUN = "experiment=textbook episodes=2 output_dir=run"
MARKER = Path("run/.pgrun.lock.owner")


@pytest.fixture(autouse=True)
def flock(monkeypatch):
    monkeypatch.setattr("fcntl.flock", mock := Mock(side_effect=OSError(errno.ENOSYS, "no")))
    monkeypatch.setattr(locks, "_BEAT_SECONDS", 0.02)
    return mock


@pytest.mark.parametrize("code", [errno.ENOSYS, errno.ENOLCK, errno.EOPNOTSUPP])
def test_it_starts_and_resumes(train, command, flock, code):
    flock.side_effect = OSError(code, "no")
    assert train(RUN)[0].status == "finished"
    assert command("resume run episodes=3")[0] == 0 and not MARKER.exists()


@pytest.mark.parametrize("left", ["", "elsewhere\n7\n3", f"{platform.node()}\n{2**30}\n3"])
def test_a_dead_jobs_marker_is_taken_over(train, command, monkeypatch, left):
    monkeypatch.setattr(locks, "_SILENT_SECONDS", 0.05)
    train(RUN)
    MARKER.write_text(left)
    assert command("resume run episodes=3")[0] == 0 and not MARKER.exists()


def test_a_suspended_job_on_this_machine_is_respected(train, refusal):
    train(RUN)
    MARKER.write_text(f"{platform.node()}\n{os.getpid()}\n3")
    assert "still running" in refusal("resume run episodes=3")


def test_a_live_job_on_another_machine_is_respected(train, command, monkeypatch):
    train(RUN)
    with holding(Path("run"), ".pgrun-job-0.lock"):
        monkeypatch.setattr(platform, "node", lambda: "elsewhere")
        status, _, errors = command("resume run episodes=3")
    assert status == 2 and "still running" in errors
