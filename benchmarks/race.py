"""Time to a score: pgrun on several fresh seeds, one at a time, and its fastest peer once.

The score is the mean of the last 100 training returns. Times are of whole commands. Exits 1 if a
row misses its floor.
"""

import argparse
import math
import statistics
import sys
from typing import NamedTuple

from timing import time_peer, time_pgrun


class Race(NamedTuple):
    pgrun: str
    peer: str  # arguments of peers/sb3_zoo.py
    score: float
    floor: float = 4  # the least that the peer's time over pgrun's median may be
    seeds: int = 3


RACES = {
    "hopper": Race("experiment=natural env=hopper critic.bootstrap=true", "trpo Hopper-v5", 2000),
    "walker2d": Race("experiment=natural env=walker2d critic.bootstrap=true", "trpo Walker2d-v5", 3000),
    "halfcheetah": Race(
        "experiment=clipped env=halfcheetah gamma=0.98 critic.bootstrap=true net.activation=relu",
        "trpo HalfCheetah-v5", 3000,
    ),
    "lunarlander": Race("experiment=natural env=lunarlander gamma=0.999", "sbx LunarLander-v3", 200),
    "memory": Race("env=cartpole_positions", "lstm CartPole-v1 --steps 100000", 475, floor=6, seeds=10),
}  # fmt: skip


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("rows", nargs="*", help=f"any of {', '.join(RACES)}; default: all")
    parser.add_argument(
        "--peers",
        action="store_true",
        help="time them too, in the .venv-peers that make race installs",
    )
    options, missed = parser.parse_args(), False
    for name in options.rows or RACES:
        race, times = RACES[name], []
        time_pgrun(f"{race.pgrun} updates=1")
        for seed in range(race.seeds):
            ours = time_pgrun(f"{race.pgrun} stop_at={race.score} seed={seed}")
            times.append(ours.seconds if (ours.score or 0) >= race.score else math.inf)
            print(
                f"{name}, seed {seed}: {ours.score:.0f} after {ours.seconds:.1f} s, {ours.steps:,} steps",
                flush=True,
            )
        if options.peers:
            line = f"sb3_zoo.py --steps 2000000 --target {race.score} {race.peer}"
            theirs = time_peer(line)
            ratio = theirs.seconds / statistics.median(times)
            missed |= ratio < race.floor
            print(
                f"{name}, peer: {theirs.score:.0f} after {theirs.seconds:.1f} s: {ratio:.1f}x",
                flush=True,
            )
    return int(missed)


if __name__ == "__main__":
    sys.exit(main())
