"""How time and memory grow, and how much of a Gymnasium run is the environment's own."""

import contextlib
import io
import subprocess
import tempfile
import time
from typing import Any
from unittest.mock import patch

import gymnasium as gym
from timing import PGRUN, time_pgrun, with_examples

import pgrun

SWEEP = "-m experiment=textbook gamma=0.9,0.95,0.98,0.99 lr=3e-4,1e-3,3e-3,1e-2"
NATURAL = "experiment=natural env=hopper critic.bootstrap=true steps=100000"
IMAGES = "env=gym env.id=pixels:Pixels-v0 env.stateless=true updates=3 episodes_per_update=8"


def share_inside_the_environment(line: str) -> float:
    """Timed at its outermost wrapper. One more wrapper would change how pgrun treats it."""
    inside = 0.0

    def stopwatch(method: Any) -> Any:
        def timed(*arguments: Any, **options: Any) -> Any:
            nonlocal inside
            inside -= time.perf_counter()
            result = method(*arguments, **options)
            inside += time.perf_counter()
            return result

        return timed

    fixed, outermost = ["cores=1", "plot=false"], gym.wrappers.TimeLimit
    with tempfile.TemporaryDirectory() as folder, contextlib.redirect_stdout(io.StringIO()):
        pgrun.train([*line.split(), *fixed, "steps=1", f"output_dir={folder}/warm"])
        with patch.multiple(
            outermost, step=stopwatch(outermost.step), reset=stopwatch(outermost.reset)
        ):
            (run,) = pgrun.train([*line.split(), *fixed, f"output_dir={folder}/timed"])
    return inside / run.seconds


def peak_megabytes(line: str) -> float:
    """Summed over the command and its workers, with shared pages split between them. Linux only."""

    def size(pid: int) -> int:
        with (
            contextlib.suppress(OSError, StopIteration),
            open(f"/proc/{pid}/smaps_rollup") as lines,
        ):
            own = next(int(line.split()[1]) for line in lines if line.startswith("Pss:"))
            with open(f"/proc/{pid}/task/{pid}/children") as children:
                return own + sum(size(int(child)) for child in children.read().split())
        return 0

    with tempfile.TemporaryDirectory() as folder:
        process, peak = (
            subprocess.Popen(
                [PGRUN, *line.split()], cwd=folder, env=with_examples(), stdout=subprocess.DEVNULL
            ),
            0,
        )
        while process.poll() is None:
            peak = max(peak, size(process.pid))
            time.sleep(0.1)
    return peak / 1024


def main() -> None:
    for line in ("experiment=textbook env=lunarlander", "env=hopper steps=60000", NATURAL):
        share = share_inside_the_environment(line)
        print(
            f"{share:.0%} of training is in the environment: {line}",
            flush=True,
        )
    for line in (
        "env=hopper steps=60000 cores=1",
        "env=hopper steps=60000 cores=2",
        "env=hopper steps=60000 cores=2 num_seeds=2",
        f"{SWEEP} num_seeds=16",
        f"{SWEEP} seed=range(16)",
        f"{SWEEP} num_seeds=160",
    ):
        timing = time_pgrun(line)
        print(
            f"{timing.seconds:6.2f} s {timing.steps_per_second:12,.0f} steps/s  {line}", flush=True
        )
    for line in (
        "env=cartpole",
        "experiment=textbook",
        "experiment=textbook episodes=10000",
        "experiment=textbook episodes=10000 env.max_episode_steps=1e9 lr=1e-9",
        f"{SWEEP} num_seeds=16",
        IMAGES,
    ):
        print(f"{peak_megabytes(line):6.0f} MB  {line}", flush=True)


if __name__ == "__main__":
    main()
