"""pgrun beside its peers: whole processes, warm caches, all cores, runs alternating.

pgrun writes its logs and checkpoints; the peers write nothing. Exits 1 if a row misses its floor.
"""

import argparse
import dataclasses
import statistics
import sys
from collections.abc import Callable

from scaling import share_inside_the_environment
from timing import RELEASE, Timing, median_of, time_peer, time_pgrun
from wide import BESIDE_JAX, shared

# How many times faster the first side is than the second.
RATIOS: dict[str, Callable[[Timing, Timing], float]] = {
    "whole": lambda ours, theirs: theirs.seconds / ours.seconds,
    "training": lambda ours, theirs: theirs.training_seconds / ours.training_seconds,
    "steps/s": lambda ours, theirs: ours.steps_per_second / theirs.steps_per_second,
}


@dataclasses.dataclass(frozen=True)
class Row:
    pgrun: str
    peer: str  # a script in peers/ with its arguments, or else another pgrun job
    floors: dict[str, float]  # the least that each of these RATIOS may be
    repeats: int = 5
    compiles: bool = False  # pgrun starts with an empty cache


def since_release(line: str, floors: dict[str, float], repeats: int = 3) -> Row:
    return Row(line, RELEASE + line, floors, repeats)


PPO = (
    "experiment=clipped env=pendulum net=medium gamma=0.9 critic.bootstrap=true clipped.max_kl=null"
)
AS_RLTOOLS = (
    f"{PPO} net.activation=relu steps_per_update=4096 clipped.epochs=2 critic.gradient_steps=32"
)
AS_REJAX = (
    f"{PPO} steps=300000 steps_per_update=2048 clipped.epochs=5 clipped.minibatches=8 "
    "critic.gradient_steps=40 critic.minibatches=8"
)
RLTOOLS = "rltools_ppo.py"
TEXTBOOK, JAX = "experiment=textbook", "jax_reinforce.py"
IMAGES = "env=gym env.id=pixels:Pixels-v0 env.stateless=true steps=24000 episodes_per_update=8"
A2C = "sb3_zoo.py a2c pixels:Pixels-v0 --steps 24000"
TABLE = "env=gym env.id={} num_seeds=8 episodes_per_update=32 steps=20000"
ROWS = {
    "one-jax": Row(TEXTBOOK, JAX, {"whole": 3, "training": 2}, repeats=7),
    "one-torch": Row(TEXTBOOK, "torch_reinforce.py", {"whole": 9}, repeats=1),
    "one-tianshou": Row(TEXTBOOK, "tianshou_reinforce.py", {"whole": 0}, repeats=1),
    "tiny-updates": Row(*shared(limit=1, episodes=200_000), {"whole": 2}),
    "ppo-one-core": Row(f"{AS_RLTOOLS} steps=300000 cores=1", RLTOOLS, {"training": 1.5}, repeats=7),
    "ppo-long": Row(f"{AS_RLTOOLS} steps=3000000", f"{RLTOOLS} --steps 3000000", {"whole": 2}, repeats=3),
    "ppo-16-seeds": Row(f"{AS_REJAX} num_seeds=16", "rejax_ppo.py --seeds 16", {"training": 3.5}, repeats=2),
    "release: clipped": since_release("experiment=clipped env=acrobot steps=200000", {"steps/s": 2.2}),
    "release: taxi": since_release("env=gym env.id=Taxi-v4 steps=300000", {"steps/s": 5}),
    "release: episodes": since_release(
        "experiment=plain env=gym env.id=lever:Lever episodes_per_update=500 episodes=60000", {"steps/s": 2.5}
    ),
    "release: board": since_release(
        "env=gym env.id=pixels:Board episodes_per_update=8 steps=16000", {"steps/s": 2}
    ),
    "release: figure": since_release("env=cartpole gamma=0.98 plot=true", {"whole": 1.2}, repeats=7),
    "256-runs": Row(
        f"-m {TEXTBOOK} gamma=0.9,0.95,0.98,0.99 lr=3e-4,1e-3,3e-3,1e-2 num_seeds=16",
        f"{JAX} --gamma 0.9 0.95 0.98 0.99 --lr 3e-4 1e-3 3e-3 1e-2 --seeds 16 --cpu-shards 2",
        {"whole": 6.5}, repeats=3,
    ),
    "large-batch": Row(
        f"{TEXTBOOK} env.max_episode_steps=500 net=medium net.activation=relu episodes_per_update=64 "
        "episodes=12800 gamma=0.99 lr=3e-3",
        f"{JAX} --max-steps 500 --hidden 64 64 --batch 64 --episodes 12800 --gamma 0.99 --lr 3e-3",
        {"whole": 3.2},
    ),
    **{f"wide: {name}": Row(*job, {"whole": 2.5}, repeats=3) for name, job in BESIDE_JAX.items()},
    "solve": Row(
        "env=cartpole stop_at=475 seed={repeat}", "sb3_ppo.py --seed {repeat}", {"whole": 16}, repeats=3
    ),
    "lunarlander": Row(
        f"{TEXTBOOK} env=lunarlander", "torch_reinforce.py --env LunarLander-v3 --max-steps 1000",
        {"steps/s": 4}, repeats=1,
    ),
    "images": Row(IMAGES, A2C, {"steps/s": 1.24}, repeats=3),
    **{
        f"tables: {name}": Row(line, f"{line} env.compiled=false", {"steps/s": 10}, repeats=3)
        for name in ("FrozenLake-v1", "CliffWalking-v1", "Taxi-v4")
        for line in [f"{TABLE.format(name)} experiment=plain net=linear"]
    },
    "per-step": Row(f"{TEXTBOOK} update=per_step", TEXTBOOK, {"steps/s": 1 / 10}),
    "first-run": Row(TEXTBOOK, JAX, {"whole": 1 / 2.5}, repeats=3, compiles=True),
    "gpu": Row(
        f"{TEXTBOOK} num_seeds=4096 device=cuda", f"{JAX} --seeds 4096", {"steps/s": 0}, repeats=3
    ),
    "gpu-images": Row(f"{IMAGES} device=cuda", f"{A2C} --device cuda", {"steps/s": 1}, repeats=3),
}  # fmt: skip
SHARE_FLOOR = 0.85


def measure(name: str, row: Row) -> bool:
    time_other = time_peer if ".py" in row.peer else time_pgrun
    time_pgrun(f"{row.pgrun.format(repeat=0)} updates=1")
    if row.peer.startswith((JAX, RLTOOLS)):  # which have compile caches to fill too
        time_other(row.peer)
    elif time_other is time_pgrun:
        time_other(f"{row.peer} updates=1")
    ours, theirs = [], []
    for repeat in range(row.repeats):
        ours.append(time_pgrun(row.pgrun.format(repeat=repeat), empty_cache=row.compiles))
        theirs.append(time_other(row.peer.format(repeat=repeat)))
    sides = [
        f"{median_of(side, 'seconds'):.2f} s ({median_of(side, 'training_seconds'):.2f} s, "
        f"{median_of(side, 'steps_per_second'):,.0f}/s)"
        for side in (ours, theirs)
    ]
    passed = True
    for kind, floor in row.floors.items():
        ratios = list(map(RATIOS[kind], ours, theirs))
        ratio = statistics.median(ratios)
        spread = f"{kind} {ratio:.2f}x ({min(ratios):.2f} to {max(ratios):.2f}, n={row.repeats})"
        verdict = f"{floor or '-'}{'  MISSED' * (ratio < floor)}"
        print(f"{name:30}{sides[0]:32}{sides[1]:32}{spread:40}{verdict}", flush=True)
        passed &= ratio >= floor
    return passed


def measure_share() -> bool:
    share = share_inside_the_environment(ROWS["lunarlander"].pgrun)
    verdict = f"{SHARE_FLOOR:.0%}{'  MISSED' * (share < SHARE_FLOOR)}"
    print(f"{'share':30}{f'{share:.1%} of LunarLander is in the environment':104}{verdict}")
    return share >= SHARE_FLOOR


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("rows", nargs="*", help="the starts of rows' names; default: all but gpu")
    options = parser.parse_args()
    print(f"{'':30}{'pgrun (training, steps)':32}{'peer (training, steps)':32}{'ratio':40}floor")
    every = [*ROWS, "share"]
    names = [name for name in every if name.startswith(tuple(options.rows))]
    if options.rows and not names:
        parser.error(f"no row starts with {options.rows[0]}")
    passed = [
        measure_share() if name == "share" else measure(name, ROWS[name])
        for name in names or [name for name in every if not name.startswith("gpu")]
    ]
    return 0 if all(passed) else 1


if __name__ == "__main__":
    sys.exit(main())
