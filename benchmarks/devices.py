"""On a machine with a GPU or many cores: what each gains. Give `gpu` or `cores` for only that part."""

import os
import sys

from timing import time_pgrun

PIXELS = "env=gym env.id=pixels:Pixels-v0 env.stateless=true episodes_per_update=8"
DENSE = "experiment=plain env=pendulum episodes_per_update=32"
ON_EACH_DEVICE = [
    "env=cartpole gamma=0.98",
    "experiment=textbook num_seeds=256 episodes=200",
    f"{DENSE} net=large updates=30",
    f"{DENSE} net.hidden=[1024,1024] updates=30",
    f"{DENSE} net.hidden=[2048,2048] updates=30",
    f"{PIXELS} steps=48000",
    f"{PIXELS} steps=12000 num_seeds=4",
]
ON_MORE_CORES = [
    "-m experiment=textbook gamma=0.9,0.95,0.98,0.99 lr=3e-4,1e-3,3e-3,1e-2 num_seeds=64",
    "env=cartpole env.compiled=false episodes=600 num_seeds=16",
    "env=pendulum env.compiled=false episodes_per_update=64 steps=400000",
]


def compare(line: str, choices: list[str]) -> None:
    """Seconds of the whole command, and in brackets of training."""
    time_pgrun(f"{line} {choices[0]} updates=1")  # to compile
    timings = {choice: time_pgrun(f"{line} {choice}") for choice in choices}
    cells = (f"{name}: {t.seconds:.1f} ({t.training_seconds:.1f})" for name, t in timings.items())
    print(f"| `{line}` | {' | '.join(cells)} |", flush=True)


def main() -> None:
    parts = sys.argv[1:] or ["gpu", "cores"]
    for line in ON_EACH_DEVICE if "gpu" in parts else ():
        compare(line, ["device=cpu", "device=cuda"])
    counts = [count for count in (1, 2, 4, 8, 16, 32, 64) if count <= (os.cpu_count() or 1)]
    for line in ON_MORE_CORES if "cores" in parts else ():
        compare(line, [f"cores={count}" for count in reversed(counts)])


if __name__ == "__main__":
    main()
