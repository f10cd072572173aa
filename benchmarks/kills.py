"""Kill training at random moments; after resuming, it must equal a run that was never interrupted."""

import argparse
import itertools
import json
import random
import subprocess
import tempfile
import time
from pathlib import Path

from timing import PGRUN, timed

from pgrun.store.checkpoint import read_checkpoint

JOBS = (
    "experiment=textbook episodes=1500",
    "-m baseline=running,value lr=0.003,0.01 num_seeds=3 episodes=800",
    "env=lunarlander steps=30000",
    "-m env.compiled=false lr=0.003,0.01 num_seeds=2 episodes=160",
)


def contents(root: Path) -> dict[Path, tuple[bytes, bytes]]:
    return {
        path.relative_to(root): (
            path.read_bytes(),
            read_checkpoint(path.parent).tensors["policy/network/parameters"].tobytes(),
        )
        for path in root.rglob("episodes.csv")
    }


def kill_after(arguments: list[str], root: Path, seconds: float) -> bool:
    """Count from when the first file appears. Returns whether the process was still running."""
    process = subprocess.Popen(arguments, stdout=subprocess.PIPE, start_new_session=True)
    while not any(root.rglob("config.yaml")):
        time.sleep(0.002)
    time.sleep(seconds)
    process.kill()
    process.communicate(timeout=5)  # returns only once every worker has let go of the pipe
    return process.returncode < 0


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--kills", type=int, default=50)
    wanted, chance, kills = parser.parse_args().kills, random.Random(0), 0
    with tempfile.TemporaryDirectory() as scratch:
        commands = [[PGRUN, *job.split(), "plot=false", "checkpoint_seconds=0.1"] for job in JOBS]
        expected = []
        for index, command in enumerate(commands):
            root = Path(scratch, f"whole_{index}")
            timed([*command, "updates=1", f"output_dir={root}_warm"])
            timed([*command, f"output_dir={root}"])
            seconds = max(
                json.loads(path.read_text())["seconds"] for path in root.rglob("summary.json")
            )
            expected.append((seconds + 0.3, contents(root)))  # and the start-up before training
        for trial, (command, (seconds, whole)) in enumerate(
            itertools.cycle(zip(commands, expected, strict=True))
        ):
            root = Path(scratch, f"killed_{trial}")
            kills += kill_after([*command, f"output_dir={root}"], root, chance.uniform(0, seconds))
            timed([PGRUN, "resume", str(root)])
            assert contents(root) == whole, f"{command} differs after a kill"
            if kills == wanted:
                break
    print(f"{kills} kills: every resumed run matched, and no worker was left behind.")


if __name__ == "__main__":
    main()
