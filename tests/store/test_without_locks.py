"""File systems that refuse flock, as some Lustre and NFS mounts do."""

import errno
import subprocess
import sys
from pathlib import Path
from unittest.mock import Mock

import filelock
import pytest

from pgrun.store import directory

pytest.importorskip("fcntl", reason="Windows always has locks")

RUN = "experiment=textbook episodes=2 output_dir=run"
LEASE = Path("run/.pgrun.lock.lease")


@pytest.fixture(autouse=True)
def flock(monkeypatch):
    monkeypatch.setattr("fcntl.flock", mock := Mock(side_effect=OSError(errno.ENOSYS, "no")))
    return mock


def leave_a_lease(host=None):
    """As a job does that is killed."""
    rename = f"socket.gethostname = lambda: {host!r}" if host else ""
    code = f"""
import os, socket
{rename}
import filelock
lease = filelock.SoftFileLease({str(LEASE)!r}, lease_duration={directory._LEASE_SECONDS})
lease.acquire()
os._exit(0)
"""
    subprocess.run([sys.executable, "-c", code], check=True)
    assert LEASE.exists()


@pytest.mark.parametrize("code", [errno.ENOSYS, errno.ENOLCK, errno.EOPNOTSUPP])
def test_it_starts_and_resumes(train, command, flock, code):
    flock.side_effect = OSError(code, "no")
    assert train(RUN)[0].status == "finished"
    command("resume run episodes=3")
    assert not LEASE.exists()


@pytest.mark.parametrize("host", [None, "elsewhere"])
def test_a_dead_jobs_lease_is_taken_over(train, command, monkeypatch, host):
    if host:  # on this machine there is no need to wait
        monkeypatch.setattr(directory, "_LEASE_SECONDS", 0.5)
    train(RUN)
    leave_a_lease(host)
    assert ("Waiting" in command("resume run episodes=3").errors) == bool(host)
    assert not LEASE.exists()


def test_a_live_job_is_respected(train, refusal):
    train(RUN)
    with filelock.SoftFileLease(LEASE, lease_duration=directory._LEASE_SECONDS):
        assert "still running" in refusal("resume run episodes=3")


def test_a_live_job_on_another_machine_is_respected(train, command, monkeypatch):
    monkeypatch.setattr(directory, "_LEASE_SECONDS", 0.5)
    train(RUN)
    with directory.holding(Path("run"), ".pgrun-job-0.lock"):
        monkeypatch.setattr("socket.gethostname", lambda: "elsewhere")
        errors = command("resume run episodes=3", status=2).errors
    assert "Waiting" in errors and "still running" in errors
